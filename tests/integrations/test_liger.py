"""Trainer with the real Liger package. Only its Triton kernel for the fused loss is replaced, by torch."""

import pytest
from transformers import Trainer, TrainingArguments

from tests.integrations.common import assert_same_outcome, collate, outcome, samples, trainer_arguments
from tests.support.breadth import slow
from tests.support.liger import fused_loss_in_torch
from tests.support.models import tiny_model
from tests.support.prefixes import GROUP, tokens_of

pytest.importorskip("liger_kernel")


def train_and_evaluate(folder, backend="ddp", cp=1, rows=None):
    liger = {"use_liger_kernel": True, "liger_kernel_config": dict.fromkeys(("rope", "rms_norm", "swiglu"), False)}
    arguments = trainer_arguments(folder, backend, cp, per_device_eval_batch_size=3, **liger if cp > 1 else {})
    with fused_loss_in_torch() as scored:
        trainer = Trainer(
            tiny_model(), TrainingArguments(**arguments), collate, rows or samples(16), samples(6, seed=1)
        )
        # DeepSpeed evaluates before training only under ZeRO-3.
        before = None if backend == "zero2" else trainer.evaluate()["eval_loss"]
        trainer.train()
        trainer.evaluate()
    return outcome(trainer), before, scored[-1:]


@pytest.mark.parametrize("backend", [slow("ddp"), "fsdp", slow("zero2")])
def test_training_and_evaluation_equal_the_plain_model(job, reference, backend):
    if backend == "fsdp":
        pytest.importorskip("accelerate", "1.16")  # before that, FSDP2 needs an optimizer
    result, before, scored = job(2, train_and_evaluate, backend, 2)
    expected, expected_before, _ = reference(1, train_and_evaluate)
    assert_same_outcome(result, expected, ["total_flos"])
    assert backend == "zero2" or before == pytest.approx(expected_before, rel=1e-5)
    tokens = sum(len(row["input_ids"]) for row in samples(6, seed=1)[3:])
    assert 0 < scored[0] < 0.55 * tokens


@pytest.mark.slow
def test_a_shared_prefix_counts_once_for_each_row(job, reference):
    rows = [{"input_ids": (ids := tokens_of(word).tolist()), "labels": ids} for word in GROUP * 4]
    result, expected = job(2, train_and_evaluate, "ddp", 2, rows), reference(1, train_and_evaluate, rows=rows)
    assert_same_outcome(result[0], expected[0], ["total_flos"])
