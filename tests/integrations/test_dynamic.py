"""A size from `enable`, and cp="dynamic", against the same script as plain data parallelism."""

from itertools import product

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from transformers import Trainer, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

import ringspan
from ringspan_patches.model import step
from tests.integrations import test_trl
from tests.integrations.common import (
    BACKENDS,
    assert_same_outcome,
    collate,
    outcome,
    samples,
    trainer_arguments,
    weights,
    zero_config,
)
from tests.integrations.trl_common import assert_equal, online_settings, run, sum_of_ids, texts
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import assert_same, plain_batch, tiny_model


def count_pooled_steps():
    """A list that gets the number of ranks in each of this process's forwards on the fast path."""
    sizes, after_layers = [], step._after_layers
    step._after_layers = lambda *args: sizes.append(args[2].transport.size) or after_layers(*args)
    return sizes


def enabled(folder, function, cp, *args, **kwargs):
    ringspan.enable(cp=cp)
    sizes = count_pooled_steps()
    return function(folder, *args, **kwargs) | {"ranks": max(sizes)}


def train(folder, backend="ddp", **changes):
    model = tiny_model(tie_word_embeddings=True)
    args = TrainingArguments(**trainer_arguments(folder, backend, 1, **changes))
    data = samples(20) + samples(4, length=150)
    trainer = Trainer(model, args, collate, data, data[:5])
    trainer.train()
    trainer.evaluate()
    return outcome(trainer) | {"names": {name for log in trainer.state.log_history for name in log}}


@pytest.mark.parametrize("backend", [name if name in ("fsdp", "zero3") else slow(name) for name in BACKENDS])
def test_trainer(job, reference, backend):
    result = job(2, enabled, train, "dynamic", backend)
    assert_same_outcome(result, reference(2, train), ("total_flos", *["grad_norm"] * (backend == "zero0")))
    assert result["ranks"] == 2
    assert {"ringspan/balance", "ringspan/balance_before_pooling"} <= result["names"]


@pytest.mark.parametrize("backend", ["ddp", slow("fsdp"), slow("zero2")])
def test_a_fixed_size_needs_no_config(job, reference, backend):
    result = job(2, enabled, train, 2, backend, per_device_train_batch_size=4)
    assert_same_outcome(result, reference(1, train), ("total_flos",))
    assert result["ranks"] == 2


@pytest.mark.slow
@pytest.mark.usefixtures("trl_models")
@pytest.mark.parametrize(("name", "backend"), list(product(["sft", "dpo", "reward", "kto"], ["ddp", "fsdp", "zero3"])))
def test_trls_trainers(job, reference, name, backend):
    function, changes = getattr(test_trl, name), {"prompt": range(3, 99)} if name == "dpo" else {}
    result = job(2, enabled, function, "dynamic", backend, **changes)
    # In the first step, policy and reference are equal, so rounding alone decides which reward is higher.
    assert_equal(result, reference(2, function, **changes), ["rewards/accuracies"])
    assert result["ranks"] == 2


def grpo(folder, backend="ddp"):
    args = GRPOConfig(**online_settings(folder, backend, 1, num_generations=4, beta=0.1))
    data = texts(16, prompt=range(60, 90))
    return run(GRPOTrainer(str(folder.parent / "policy"), sum_of_ids, args, data, data.take(2)))


@pytest.mark.slow
@pytest.mark.usefixtures("trl_models")
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_grpo_shares_prompts_across_ranks(job, reference, backend):
    result, expected = job(2, enabled, grpo, "dynamic", backend), reference(2, grpo)
    assert_equal(result, expected)
    assert result["tokens"][0] < 0.7 * expected["tokens"][0]


def images_under_deepspeed(folder, stage):
    """Only the first rank has images, and each scales its loss in its own way."""
    model, rank = media_model("llava"), dist.get_rank()
    batches = [media_batch(model, [3, 2, 3, 1]), media_batch(model, seed=1)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if stage is None:
        ((model(**batches[0]).loss + 3 * model(**batches[1]).loss) / 2).backward()
        optimizer.step()
        return {"weights": weights(model)}
    ringspan.enable()
    config = zero_config(stage, train_batch_size=2, context_parallel="dynamic")
    sizes, engine = count_pooled_steps(), deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(**batches[rank]).loss * (1 + 2 * rank))
    engine.step()
    return {"weights": weights(model), "ranks": max(sizes)}


@pytest.mark.parametrize("stage", [slow(0), slow(1), slow(2), 3])
def test_deepspeeds_flag(job, reference, stage):
    result = job(2, images_under_deepspeed, stage)
    assert_same(result["weights"], reference(1, images_under_deepspeed, None)["weights"])
    assert result["ranks"] == 2


def with_a_budget(folder):
    ringspan.enable(memory=1e-4)
    model = Accelerator(cpu=True).prepare(tiny_model())
    with pytest.raises(ringspan.UnsupportedError, match="memory budget"):
        model(**plain_batch(1, 400))
    return True


def test_a_memory_budget_needs_no_ring(job):
    assert job(1, with_a_budget)


def disagree(folder):
    with pytest.raises(ValueError, match='whole number of at least 1, or "dynamic"'):
        ringspan.enable(cp="auto")
    ringspan.enable(cp="dynamic")
    with pytest.raises(ValueError, match="cp is 2 in accelerate's config, but 'dynamic' in ringspan"):
        Accelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=2))
    with pytest.raises(ValueError, match="cp is 2 in the DeepSpeed config"):
        deepspeed.initialize(model=tiny_model(), config=zero_config(1, 2, train_batch_size=1))
    with pytest.raises(ringspan.UnsupportedError, match="no model is on one"):
        torch.optim.SGD(tiny_model().parameters()).step()
    return True


def test_sizes_that_disagree_or_go_unused(job):
    assert job(2, disagree)
