"""Runs axolotl's own `load_cfg` and `do_train` on CPU ranks, forked from a process that has done the slow imports."""

import os

os.environ.update(AXOLOTL_DO_NOT_TRACK="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")

import faulthandler
import gc
import json
import multiprocessing
import random
import socket
import sys
import time
from contextlib import ExitStack
from functools import cache
from multiprocessing.connection import wait

import axolotl.common.datasets
import axolotl.core.builders
import axolotl.train  # noqa: F401
import datasets
import numpy as np
import torch
import torch.distributed as dist
import yaml
from accelerate import ParallelismConfig
from axolotl.cli.args import TrainerCliArgs
from axolotl.cli.config import load_cfg
from axolotl.cli.train import do_train
from axolotl.integrations.base import BasePlugin, PluginManager  # noqa: F401
from axolotl.utils.samplers import MultipackBatchSampler
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from tests.support.watching import tokens_in_linear_layers

PLUGIN = "ringspan.axolotl.RingspanPlugin"
WORDS = [f"w{i}" for i in range(60)]


def write_inputs(folder, hidden=32, layers=2, longest=24, samples=48):
    """A model, a tokenizer and data. Returns the settings that all jobs share."""
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    config = LlamaConfig(vocab_size=len(vocabulary), num_key_value_heads=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(2, longest))) + " "

    for name, count in ("train", samples), ("test", 16):
        rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "base_model": str(folder / "model"),
        "sequence_len": 64,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_epochs": 1,
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler": "cosine",
        "warmup_ratio": 0.3,
        "max_grad_norm": 1e9,
        "bf16": False,
        "float32": True,
        "attn_implementation": "sdpa",
        "seed": 1,
        "logging_steps": 1,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
    }


@cache
def _compile_the_packer():
    """numba takes longer over it than a whole job, so do it once, before the forks."""
    sizes = {"batch_size": 1, "batch_max_len": 8, "bin_size": 8, "num_processes": 1}
    MultipackBatchSampler(range(4), lengths=np.arange(1, 5), **sizes).generate_batches()


def sft(folder):
    kind = {"field_instruction": "prompt", "field_output": "chosen", "format": "{instruction}", "system_prompt": ""}
    return _data(folder, kind | {"no_input_format": "{instruction}"})


def dpo(folder):
    formats = {f"{name}_format": f"{{{name}}}" for name in ("prompt", "chosen", "rejected")}
    fields = {f"field_{name}": name for name in ("prompt", "chosen", "rejected")}
    return _data(folder, fields | formats) | {"rl": "dpo"}


def _data(folder, kind):
    return {
        key: [{"path": str(folder / f"{name}.jsonl"), "ds_type": "json", "split": "train", "type": kind}]
        for key, name in (("datasets", "train"), ("test_datasets", "test"))
    }


class Watch(BasePlugin, TrainerCallback):
    """Records what a rank has done, and the tokens that its K and V projections saw in the second step."""

    def add_callbacks_post_trainer(self, cfg, trainer):
        self.watching, self.tokens = ExitStack(), []
        return [self]

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.tokens = self.watching.enter_context(tokens_in_linear_layers(width=16))

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.watching.close()

    def on_train_end(self, args, state, control, model, **kwargs):
        weights = {
            name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()
            for name, weight in model.named_parameters()
        }
        result = {"log": state.log_history, "weights": weights, "tokens": sum(self.tokens)}
        result["is_sharded"] = any(isinstance(weight, DTensor) for weight in model.parameters())
        torch.save(result, f"{args.output_dir}/result{os.environ['RANK']}.pt")


def write_config(folder, settings, cp=None, watch=Watch):
    folder.mkdir(parents=True, exist_ok=True)
    plugins = [f"{watch.__module__}.{watch.__name__}", *[PLUGIN] * (cp is not None)]
    places = {"output_dir": str(folder), "dataset_prepared_path": str(folder / "prepared")}
    size = {} if cp is None else {"ringspan_cp": cp}
    (folder / "job.yaml").write_text(yaml.safe_dump({"plugins": plugins} | places | size | settings))
    return str(folder / "job.yaml")


def run(folder, settings, ranks, cp=None, watch=Watch, timeout=240):
    """Each rank's result."""
    config = write_config(folder, settings, cp, watch)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    _compile_the_packer()
    gc.freeze()  # the sampler collects garbage after each packing, which takes seconds with these imports
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_rank, args=(folder, config, rank, ranks, port)) for rank in range(ranks)]
    for process in processes:
        process.start()
    end = time.monotonic() + timeout
    try:
        while (running := [each for each in processes if each.exitcode is None]) and time.monotonic() < end:
            if any(each.exitcode for each in processes):
                break
            wait([each.sentinel for each in running], 1)
        assert [each.exitcode for each in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [torch.load(folder / f"result{rank}.pt") for rank in range(ranks)]


def _without_workers(method):
    return lambda *args, **kwargs: method(*args, **kwargs | {"num_proc": None})


def _rank(folder, config, rank, ranks, port):
    faulthandler.dump_traceback_later(200, file=sys.__stderr__)
    for name in "map", "filter", "save_to_disk":  # a worker would be spawned, and do the slow imports again
        setattr(datasets.Dataset, name, _without_workers(getattr(datasets.Dataset, name)))
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), ACCELERATE_USE_CPU="true")
    torch.cuda.can_device_access_peer = lambda *_: True  # with several ranks, axolotl takes GPUs for granted
    build_mesh = ParallelismConfig.build_device_mesh
    ParallelismConfig.build_device_mesh = lambda config, _: build_mesh(config, "cpu")
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    else:
        del os.environ["LOCAL_RANK"]
    torch.manual_seed(0)  # axolotl estimates the number of steps by a random packing, before it sets its seed
    cfg = load_cfg(config)
    cfg.device_map = "cpu"
    do_train(cfg, TrainerCliArgs())
