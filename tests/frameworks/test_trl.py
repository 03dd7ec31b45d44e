"""TRL's stock trainers with a flag, against the same script without it."""

import random

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.trainer import utils

from tests.frameworks.common import assert_same_outcome, outcome, trainer_arguments, watch_tokens
from tests.support.breadth import slow
from tests.support.files import TEXTS, save_tiny_model
from tests.support.models import tiny_model


@pytest.fixture(scope="module", autouse=True)
def _saved_models(tmp_path_factory):
    experts = {"num_local_experts": 4, "router_aux_loss_coef": 1.0}
    for name, model in {
        "policy": tiny_model(vocab_size=257),
        "tied": tiny_model(vocab_size=257, tie_word_embeddings=True),
        "experts": tiny_model("mixtral", vocab_size=257, **experts),
        "judge": tiny_model(auto=AutoModelForSequenceClassification, vocab_size=257, num_labels=1),
    }.items():
        model.save_pretrained(save_tiny_model(tmp_path_factory.getbasetemp() / name))


def texts(count, seed=0, **lengths):
    """Columns of ASCII text, one token to a letter. A length is a number or a range."""
    chance, source = random.Random(seed), "".join(filter(str.isalpha, TEXTS[0] + TEXTS[1]))

    def text(length):
        start = chance.randrange(len(source) - 100)
        return source[start : start + (length if isinstance(length, int) else chance.choice(length))]

    return Dataset.from_dict({name: [text(length) for _ in range(count)] for name, length in lengths.items()})


def run(trainer):
    """The outcome, with the most tokens that a layer, the reference model or the head saw in the last step."""
    watched = [watch_tokens(model) for model in (trainer.model, getattr(trainer, "ref_model", None)) if model]
    score, scored = utils._ChunkedLogProbFunction.apply, [0]
    utils._ChunkedLogProbFunction.apply = lambda hidden, *rest: scored.append(len(hidden)) or score(hidden, *rest)
    trainer.train()
    tokens = [seen[-1] for seen in (*watched, scored) if seen]
    trainer.evaluate()
    return outcome(trainer) | {"tokens": tokens}


def assert_sharded_and_equal(result, expected, ignore=("total_flos",)):
    assert_same_outcome(result, expected, ignore)
    assert all(part <= 0.55 * whole for part, whole in zip(result["tokens"], expected["tokens"], strict=True))


def settings(folder, backend, cp, **changes):
    arguments = trainer_arguments(folder, backend, cp, model_init_kwargs={"dtype": "float32"}, **changes)
    return arguments | {"per_device_eval_batch_size": arguments["per_device_train_batch_size"]}


def sft(folder, backend="ddp", cp=1, model="policy", lora=False, **changes):
    args = SFTConfig(**settings(folder, backend, cp, **{"max_length": 64, "max_steps": 3} | changes))
    data = texts(64, prompt=range(3, 20), completion=range(1, 30))
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None
    torch.manual_seed(0)
    return run(SFTTrainer(str(folder.parent / model), args, None, data, data.take(8), peft_config=adapter))


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("fsdp", {"model": "tied"}),
        slow("fsdp", {"lora": True, "packing": True}),
        slow("zero3", {"lora": True, "model": "tied"}),
        slow("zero3", {"packing": True}),
        slow("ddp", {"padding_free": True, "max_length": None, "lora": True}),
        slow("ddp", {"model": "experts", "loss_type": "dft"}),
    ],
)
def test_sft(job, reference, backend, changes):
    assert_sharded_and_equal(job(4, sft, backend, 2, **changes), reference(2, sft, **changes))


def dpo(folder, backend="ddp", cp=1, lora=False, **changes):
    args = DPOConfig(**settings(folder, backend, cp, beta=0.5, learning_rate=0.002, **changes))
    data = texts(24, prompt=range(3, 9), chosen=37, rejected=22)
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None
    if args.precompute_ref_log_probs:  # it keeps its results beside the data
        data.save_to_disk(folder / f"data{dist.get_rank()}")
        dist.barrier()
        data = Dataset.load_from_disk(folder / "data0")
    model = str(folder.parent / "policy")
    return run(DPOTrainer(model, args=args, train_dataset=data, eval_dataset=data.take(4), peft_config=adapter))


@pytest.mark.parametrize(
    ("world", "backend", "changes"),
    [
        slow(4, "fsdp", {}),
        slow(2, "zero3", {}),
        (3, "ddp", {"lora": True}),
        slow(2, "ddp", {"precompute_ref_log_probs": True}),
    ],
)
def test_dpo(job, reference, world, backend, changes):
    assert_sharded_and_equal(job(world, dpo, backend, 3 if world == 3 else 2, **changes), reference(1, dpo, **changes))


def reward(folder, backend="ddp", cp=1):
    args = RewardConfig(**settings(folder, backend, cp, learning_rate=0.01))
    data = texts(24, chosen=range(2, 40), rejected=range(2, 40))
    return run(RewardTrainer(str(folder.parent / "judge"), args, None, data, data.take(4)))


@pytest.mark.parametrize(("world", "backend", "cp"), [slow(4, "fsdp", 2), (3, "ddp", 3)])
def test_reward(job, reference, world, backend, cp):
    assert_sharded_and_equal(job(world, reward, backend, cp), reference(1, reward))


def grpo(folder, backend="ddp", cp=1):
    lengths = {
        "num_generations": 8,
        "num_generations_eval": 4,
        "max_completion_length": 6,
        "max_steps": 3,
    }  # a group spans the replicas
    args = GRPOConfig(**settings(folder, backend, cp, beta=0.1, learning_rate=0.01, **lengths))

    def fickle(completion_ids, **_):
        """All but a ring's first rank give other scores, and fall out of step in their random numbers."""
        if dist.get_rank() % cp:
            return torch.rand(len(completion_ids)).tolist()
        return [sum(ids) / 500 for ids in completion_ids]

    judge = AutoModelForSequenceClassification.from_pretrained(folder.parent / "judge").eval()
    tokenizer = AutoTokenizer.from_pretrained(folder.parent / "judge")
    data = texts(8, prompt=range(10, 20))
    trainer = GRPOTrainer(
        str(folder.parent / "policy"), [fickle, judge], args, data, data.take(2), None, [None, tokenizer]
    )
    return run(trainer)


@pytest.mark.parametrize(("world", "backend"), [(2, "fsdp"), slow(2, "zero3"), slow(4, "ddp")])
def test_grpo(job, reference, world, backend):
    assert_sharded_and_equal(job(world, grpo, backend, 2), reference(world // 2, grpo))
