"""Tiny ms-swift jobs. Their ranks are forked, because importing ms-swift takes longer than all of them."""

import gc
import json
import multiprocessing
import os
import random
import socket
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image
from safetensors.torch import load_file
from swift.arguments import SftArguments
from swift.pipelines import rlhf_main, sft_main
from swift.rlhf_trainers import DPOTrainer
from swift.template import register_template
from swift.template.templates.llava import LlavaHfTemplate
from swift.template.templates.qwen import QwenTemplateMeta
from swift.trainers import Seq2SeqTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from ringspan import PerformanceWarning, declare
from ringspan.sharded import ShardedTensor

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_inputs(folder, **sizes):
    vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIAL])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=SPECIAL[0], eos_token=SPECIAL[2])
    fast.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2} | sizes
    config = Qwen2Config(vocab_size=len(vocabulary), num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = Qwen2ForCausalLM(config)
    model.lm_head.weight.data[[vocabulary[letter] for letter in "abc"]] *= 3  # so that token_acc is not zero
    model.save_pretrained(folder / "model")
    draw = random.Random(0)

    def text(longest):
        return "".join(draw.choices("abc", k=draw.randint(4, longest)))

    for name, count in ("train", 36), ("val", 5):
        with (folder / f"{name}.jsonl").open("w") as sft, (folder / f"{name}_pairs.jsonl").open("w") as dpo:
            for i in range(count):
                turns = [("user", text(30)), ("assistant", text(20 if i % 3 else 300))]
                row = {"messages": [{"role": role, "content": content} for role, content in turns]}
                print(json.dumps(row), file=sft)
                print(json.dumps(row | {"rejected_response": text(40)}), file=dpo)


def write_llava(folder):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text = Qwen2Config.from_pretrained(folder / "model", vocab_size=len(tokenizer))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = CLIPVisionConfig(image_size=16, patch_size=4, **sizes)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=len(tokenizer) - 1)
    LlavaForConditionalGeneration(config).save_pretrained(folder / "llava")
    images = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    counting = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    LlavaProcessor(images, tokenizer, **counting).save_pretrained(folder / "llava")
    Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768)).save(folder / "image.png")
    for name in "train", "val":
        rows = [json.loads(row) | {"images": [str(folder / "image.png")]} for row in (folder / f"{name}.jsonl").open()]
        (folder / f"{name}_images.jsonl").write_text("\n".join(map(json.dumps, rows)))


class EmbeddingLlava(LlavaHfTemplate):
    """Like ms-swift's templates for Qwen-VL, which need torchvision, it embeds in a hook before the model's forward."""

    def _post_encode(self, model, inputs):
        llava, ids = self.get_base_model(model).model, inputs["input_ids"]
        features = torch.cat(list(llava.get_image_features(inputs["pixel_values"]).pooler_output))
        is_image = (ids == llava.config.image_token_id)[..., None]
        return {"inputs_embeds": llava.get_input_embeddings()(ids).masked_scatter(is_image, features)}


register_template(QwenTemplateMeta("embedding_llava", template_cls=EmbeddingLlava))


def arguments(folder, output, **changes):
    data = "_pairs.jsonl" if "rlhf_type" in changes else "_images.jsonl" if "freeze_vit" in changes else ".jsonl"
    settings = {
        "model": folder / "model",
        "model_type": "qwen2",
        "template": "qwen",
        "check_model": False,  # it would ask ModelScope
        "report_to": "none",
        "dataset": folder / f"train{data}",
        "val_dataset": folder / f"val{data}",
        "output_dir": output,
        "add_version": False,
        "use_cpu": True,
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "tuner_type": "lora",
        "lora_dropout": 0,
        "optim": "sgd",
        "learning_rate": 0.02,
        "max_grad_norm": 0,
        "gradient_checkpointing_kwargs": '{{"use_reentrant": false}}',  # its default on several ranks, but not on one
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "eval_steps": 3,
        "save_steps": 2,
        "dataloader_num_workers": 0,
        "disable_tqdm": True,
    } | changes
    words = [
        (f"--{name}", str(value).format(runs=output.parent)) for name, value in settings.items() if value is not None
    ]
    return [word for pair in words for word in pair]


def plugin(folder, cp):
    path = folder / f"ring_{cp}.py"
    path.write_text(f"import ringspan\nringspan.enable(cp={cp!r})\n")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(folder, world, cp, cases, run=None):
    """Run the cases, each a dictionary of arguments, one after the other. Return the folder of their outputs."""
    runs = folder / f"{world}_{cp}_{next(iter(cases))}"
    runs.mkdir()
    extra = {"external_plugins": plugin(folder, cp)} if cp else {}
    extra |= {"ddp_backend": "gloo"} if world > 1 else {}
    cases = {name: arguments(folder, runs / name, **case, **extra) for name, case in cases.items()}
    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_rank, args=(i, world, port, runs, cases, run or _run)) for i in range(world)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(400)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    return runs


def _rank(rank, world, port, runs, cases, run):
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    gc.freeze()  # ms-swift collects garbage often, which would copy all of the parent's memory
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", PerformanceWarning)
    for name, words in cases.items():
        (runs / f"{name}.{rank}.json").write_text(json.dumps(run(words)))


def _run(words):
    """Return what this rank's layers and head saw in training, or the error."""
    seen = {"tokens": [], "sharded_in_layers": False, "whole_logits": False, "error": None}
    plain_mlp, plain_accuracy, plain_score = (
        Qwen2MLP.forward,
        Seq2SeqTrainer._compute_acc,
        DPOTrainer.get_per_token_logps,
    )

    @declare
    def count(mlp, x):
        seen["sharded_in_layers"] |= isinstance(x, ShardedTensor)
        seen["tokens"] += [x.shape[:-1].numel()] * (mlp.training and torch.is_grad_enabled())
        return plain_mlp(mlp, x)

    def note(logits):
        with torch.no_grad():
            seen["whole_logits"] |= not isinstance(logits.detach(), ShardedTensor)

    def accuracy(trainer, outputs, *args, **kwargs):
        note(outputs.logits)
        return plain_accuracy(trainer, outputs, *args, **kwargs)

    def score(trainer, logits, *args, **kwargs):
        note(logits)
        return plain_score(trainer, logits, *args, **kwargs)

    with (
        patch.object(Qwen2MLP, "forward", count),
        patch.object(Seq2SeqTrainer, "_compute_acc", accuracy),
        patch.object(DPOTrainer, "get_per_token_logps", score),
        # ms-swift allows packing only with flash attention, which needs a GPU. SDPA finds the same documents.
        patch.object(SftArguments, "_check_padding_free") if "--padding_free" in words else nullcontext(),
    ):
        try:
            (rlhf_main if "--rlhf_type" in words else sft_main)(words)
        except Exception:
            seen["error"] = traceback.format_exc()
    return seen


def seen_by(runs, name, rank=0):
    return json.loads((runs / f"{name}.{rank}.json").read_text())


def results(output):
    """The logged numbers that are no timings, and the last weights."""
    last = max(Path(output).glob("checkpoint-*"))
    timings = "runtime", "second", "speed", "time", "memory", "ringspan", "global_step"
    logged = {
        (entry["step"], name): value
        for entry in json.loads((last / "trainer_state.json").read_text())["log_history"]
        for name, value in entry.items()
        if not any(word in name for word in timings)
    }
    return logged, load_file(next(last.glob("*model.safetensors")))
