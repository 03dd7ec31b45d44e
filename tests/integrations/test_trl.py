"""TRL's offline trainers with a flag, against the same script without it."""

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from tests.integrations.trl_common import assert_equal, assert_sharded_and_equal, run, settings, texts
from tests.support.breadth import slow

pytestmark = pytest.mark.usefixtures("trl_models")


def sft(folder, backend="ddp", cp=1, model="policy", lora=False, **changes):
    args = SFTConfig(**settings(folder, backend, cp, **{"max_length": 64, "max_steps": 3} | changes))
    data = texts(64, prompt=range(3, 20), completion=range(1, 30))
    saved = {"modules_to_save": ["lm_head"]} if lora == "and head" else {}
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **saved) if lora else None
    torch.manual_seed(0)
    return run(SFTTrainer(str(folder.parent / model), args, None, data, data.take(8), peft_config=adapter))


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("fsdp", {"model": "tied"}),
        slow("fsdp", {"lora": True, "packing": True}),
        slow("fsdp", {"lora": "and head"}),
        slow("zero3", {"lora": True, "model": "tied"}),
        slow("zero3", {"packing": True}),
        slow("ddp", {"padding_free": True, "max_length": None, "lora": True}),
        slow("ddp", {"model": "experts", "loss_type": "dft"}),
    ],
)
def test_sft(job, reference, backend, changes):
    assert_sharded_and_equal(job(4, sft, backend, 2, **changes), reference(2, sft, **changes))


def dpo(folder, backend="ddp", cp=1, lora=False, prompt=range(3, 9), **changes):
    # A reward is beta times a difference of sums near 240, which fp32 holds in steps of 1.5e-5.
    args = DPOConfig(**settings(folder, backend, cp, beta=0.1, learning_rate=0.01, **changes))
    data = texts(24, prompt=prompt, chosen=37, rejected=22)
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


@pytest.mark.parametrize("backend", [slow("fsdp"), slow("zero3")])
def test_dpo_computes_each_prompt_once(job, reference, backend):
    result, expected = job(2, dpo, backend, 2, prompt=200), reference(1, dpo, prompt=200)
    assert_equal(result, expected)
    assert result["tokens"][0] <= 0.3 * expected["tokens"][0]


def reward(folder, backend="ddp", cp=1):
    args = RewardConfig(**settings(folder, backend, cp, learning_rate=0.01))
    data = texts(24, chosen=range(2, 40), rejected=range(2, 40))
    return run(RewardTrainer(str(folder.parent / "judge"), args, None, data, data.take(4)))


@pytest.mark.slow
@pytest.mark.parametrize(("world", "backend", "cp"), [(4, "fsdp", 2), (4, "zero3", 2), (3, "ddp", 3)])
def test_reward(job, reference, world, backend, cp):
    assert_sharded_and_equal(job(world, reward, backend, cp), reference(1, reward))


def kto(folder, backend="ddp", cp=1):
    args = KTOConfig(**settings(folder, backend, cp, beta=0.5, learning_rate=0.01))
    # A reward is the difference of two sums of log-probabilities, which fp32 rounds by 1e-5 if completions are long.
    data = texts(24, prompt=range(20, 30), completion=range(2, 6)).add_column("label", [True, False, True] * 8)
    return run(KTOTrainer(str(folder.parent / "policy"), args=args, train_dataset=data, eval_dataset=data.take(4)))


@pytest.mark.slow
@pytest.mark.parametrize(("world", "backend"), [(2, "ddp"), (4, "fsdp"), (2, "zero3"), (4, "zero2")])
def test_kto(job, reference, world, backend):
    assert_sharded_and_equal(job(world, kto, backend, 2), reference(world // 2, kto))


def orpo(folder, backend="ddp", cp=1, padded=True):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    args = ORPOConfig(**settings(folder, backend, cp, learning_rate=0.01, max_length=64))
    args.model_init_kwargs["device_map"] = None  # ZeRO-3 refuses ORPO's default
    data = (
        texts(24, prompt=range(3, 9), chosen=37, rejected=22) if padded else texts(24, prompt=5, chosen=9, rejected=9)
    )
    model = str(folder.parent / "policy")
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="</s>")
    trainer = ORPOTrainer(model, args, train_dataset=data, eval_dataset=data.take(4), processing_class=tokenizer)
    return run(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "backend", "padded"), [(4, "ddp", False), (4, "fsdp", True), (2, "zero3", True)])
def test_orpo(job, reference, world, backend, padded):
    result, expected = job(world, orpo, backend, 2, padded), reference(world // 2, orpo, padded=padded)
    assert_sharded_and_equal(result, expected)
