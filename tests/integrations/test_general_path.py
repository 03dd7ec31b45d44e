"""Undeclared code and hooks under Trainer, with each way of spreading the weights."""

import pytest
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from tests.general.edits import SEVERAL, edited
from tests.integrations.common import BACKENDS, assert_same_outcome, collate, outcome, samples, trainer_arguments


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
