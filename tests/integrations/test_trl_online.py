"""TRL's trainers that generate, with a flag, against the same script without it."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

import ringspan
from tests.integrations.trl_common import (
    assert_equal,
    assert_sharded_and_equal,
    online_settings,
    run,
    sum_of_ids,
    texts,
)
from tests.support.breadth import cases

pytestmark = pytest.mark.usefixtures("trl_models")

KINDS = {"grpo": (GRPOConfig, GRPOTrainer), "rloo": (RLOOConfig, RLOOTrainer)}
BACKENDS = ["ddp", "fsdp", "zero2", "zero3"]


def reinforce(folder, kind, backend="ddp", cp=1):
    config, trainer = KINDS[kind]
    groups = {"num_generations": 8, "num_generations_eval": 4}  # a group spans the replicas
    args = config(**online_settings(folder, backend, cp, beta=0.1, **groups))

    def fickle(completion_ids, **_):
        """All but a ring's first rank give other scores, and fall out of step in their random numbers."""
        return torch.rand(len(completion_ids)).tolist() if dist.get_rank() % cp else sum_of_ids(completion_ids)

    judge = AutoModelForSequenceClassification.from_pretrained(folder.parent / "judge").eval()
    tokenizer = AutoTokenizer.from_pretrained(folder.parent / "judge")
    data = texts(8, prompt=range(10, 20))
    model = str(folder.parent / "policy")
    return run(trainer(model, [fickle, judge], args, data, data.take(2), None, [None, tokenizer]))


@pytest.mark.parametrize(("kind", "world", "backend"), cases(KINDS, [2, 4], BACKENDS, quick=[("grpo", 2, "fsdp")]))
def test_grpo_and_rloo(job, reference, kind, world, backend):
    assert_sharded_and_equal(job(world, reinforce, kind, backend, 2), reference(world // 2, reinforce, kind))


def distil(folder, backend="ddp", cp=1, model="policy", lora=False, teachers=None, outputs="auto", **changes):
    """The outcome, with the kinds of tensor in which the two models' hidden states came."""
    if cp > 1:
        ringspan.enable(outputs=outputs)
    args = DistillationConfig(**online_settings(folder, backend, cp, **{"max_completion_length": 12} | changes))
    data, teacher = texts(24, prompt=range(40, 50)), str(folder.parent / "teacher")
    if teachers:
        data = data.add_column("teacher_id", teachers * (24 // len(teachers)))
        teacher = {name: str(folder.parent / name) for name in teachers}
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None
    trainer = DistillationTrainer(str(folder.parent / model), teacher, args, data, data.take(4), peft_config=adapter)

    from trl.trainer import distillation_trainer as module

    kinds, loss = set(), module._chunked_divergence_loss

    def watched_loss(student, teacher, *args, **kwargs):
        kinds.update(type(hidden).__name__ for hidden in (student, teacher))
        return loss(student, teacher, *args, **kwargs)

    module._chunked_divergence_loss = watched_loss
    return run(trainer) | {"kinds": kinds}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "backend", "changes"),
    [
        *product([2, 4], BACKENDS, [{}]),
        (4, "fsdp", {"model": "tied", "beta": 0.5}),
        (2, "fsdp", {"lora": True}),
        (2, "zero3", {"lora": True, "beta": 0.0}),
        (4, "ddp", {"teachers": ["teacher", "tied", "tied"]}),
    ],
)
def test_distillation(job, reference, world, backend, changes):
    result = job(world, distil, backend, 2, **changes)
    assert_sharded_and_equal(result, reference(world // 2, distil, **changes))
    assert result["kinds"] == {"ShardedTensor"}


@pytest.mark.slow
def test_distillation_shares_out_whole_hidden_states_too(job, reference):
    result = job(2, distil, "ddp", 2, outputs="whole")
    assert_sharded_and_equal(result, reference(1, distil))
    assert result["kinds"] == {"Tensor"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero3"])
def test_distillation_with_fewer_tokens_than_ranks(job, reference, backend):
    changes = {"batch": 1, "max_completion_length": 2}
    assert_equal(job(3, distil, backend, 3, **changes), reference(1, distil, **changes))
