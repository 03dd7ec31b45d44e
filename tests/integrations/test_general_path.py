"""Undeclared code and hooks under Trainer, with each way of spreading the weights."""

import copy

import pytest
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

import ringspan
from tests.general.edits import SEVERAL, edited
from tests.integrations.common import (
    BACKENDS,
    assert_same_outcome,
    collate,
    outcome,
    samples,
    trainer_arguments,
    weights,
)
from tests.integrations.test_encoders import stepper
from tests.support.breadth import slow
from tests.support.models import assert_same, padded_batch, plain_batch, tiny_model


def train(folder, backend, cp):
    model = edited(*SEVERAL)
    arguments = TrainingArguments(**trainer_arguments(folder, backend, cp, gradient_checkpointing=True))
    if dist.get_rank() == 0:  # as for a log
        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, x: float(x.detach().norm()) and None)
    trainer = Trainer(model, arguments, collate, samples(16, length=20))
    trainer.train()
    return outcome(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_training_equals_one_process(job, reference, backend):
    assert_same_outcome(job(4, train, backend, 2), reference(1, train, "ddp", 1), ignore=["total_flos", "grad_norm"])


def train_replicas_on_different_kinds_of_batch(folder, backend):
    plain = tiny_model("mixtral" if backend == "experts" else "llama", attention="sdpa")
    model, (one, padded) = copy.deepcopy(plain), (plain_batch(1, 20), padded_batch([9, 20], "left"))
    model.model.norm.register_forward_hook(lambda *_: None)
    if backend == "experts":
        ringspan.parallelize(model, ringspan.init_mesh(cp=2), expert_parallel=4)
    plain_step, ring_step = stepper(plain, "", 1), stepper(model, backend, 2)
    for batches in (one, one), (one, padded), (padded, one):
        plain_step(*batches)
        ring_step(batches[dist.get_rank() // 2])
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize("backend", ["zero3", slow("experts")])
def test_replicas_meet_a_new_kind_of_batch_in_different_steps(job, backend):
    job(4, train_replicas_on_different_kinds_of_batch, backend)
