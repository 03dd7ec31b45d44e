"""Trainer subclasses that go round the DDP wrapper, or gather from other ranks."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

from tests.integrations.common import assert_same_outcome, collate, outcome, samples, trainer_arguments
from tests.support.models import tiny_model


class Unwrapped(Trainer):
    def compute_loss(self, model, *args, **kwargs):
        return super().compute_loss(self.model, *args, **kwargs)


class InBatchNegatives(Trainer):
    """It gathers as docs/custom-code.md says."""

    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs, output_hidden_states=True)
        queries, keys = outputs.hidden_states[-1][:, 5], outputs.hidden_states[-1][:, 10]
        parts = list(self.accelerator.gather(keys.detach().contiguous()).split(len(keys)))
        parts[self.accelerator.process_index] = keys
        own = self.accelerator.process_index * len(keys) + torch.arange(len(keys))
        return outputs.loss + cross_entropy(0.1 * queries @ torch.cat(parts).T, own)


def train(folder, cls, cp=1):
    trainer = cls(tiny_model(), TrainingArguments(**trainer_arguments(folder, "ddp", cp)), collate, samples(16))
    trainer.train()
    return outcome(trainer)


def test_a_call_round_the_ddp_wrapper_is_averaged_too(job):
    assert_same_outcome(job(2, train, Unwrapped, 2), job(1, train, Trainer))


@pytest.mark.slow
def test_in_batch_negatives_see_each_ring_once(job):
    assert_same_outcome(job(4, train, InBatchNegatives, 2), job(2, train, InBatchNegatives))
