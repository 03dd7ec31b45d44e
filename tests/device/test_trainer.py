"""Each feature through Trainer in bf16, against the untouched model in fp32 on the CPU."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from accelerate import ParallelismConfig
from transformers import PrinterCallback, Trainer, TrainingArguments

import ringspan
from ringspan_patches.model.on_ring import ring_of
from tests import simulated
from tests.device.common import Waits, assert_as_exact, on_device
from tests.device.features import FEATURES, available, stock_loss
from tests.support import devices
from tests.support.models import gradients, step


class Watched(Trainer):
    """It keeps the loss, the gradients and the waits of its last step."""

    def training_step(self, *args, **kwargs):
        with simulated.watch() as log:
            loss = super().training_step(*args, **kwargs)
        self.waits, self.result = Waits.of(log).ours, {"loss": loss} | gradients(self.model)
        return loss


class WithOwnLoss(Watched):
    def compute_loss(self, model, inputs, **_):
        return self.loss(model, inputs)


def train(folder, feature, batch, fsdp):
    arguments = TrainingArguments(
        output_dir=folder,
        parallelism_config=ParallelismConfig(cp_size=2),
        use_cpu=devices.chosen() == "cpu",
        bf16=True,
        per_device_train_batch_size=1,  # of the data set's entries, and each is a whole batch
        remove_unused_columns=False,
        max_steps=3,
        learning_rate=0.0,  # so that the last step still has the untouched model's weights
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if fsdp else {}),
    )
    kind = Watched if feature.loss is stock_loss else WithOwnLoss
    trainer = kind(feature.model(), arguments, data_collator=lambda entries: batch, train_dataset=[{}] * 3)
    trainer.loss, trainer.model_accepts_loss_kwargs = (
        feature.loss,
        trainer.model_accepts_loss_kwargs and kind is Watched,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert any(map(ring_of, trainer.model.modules()))
    return trainer


def check_features(folder, names, fsdp, options):
    device = devices.current()
    ringspan.enable(**options)
    for name in names:
        feature = FEATURES[name]
        batch = feature.batch()
        exact = step(feature.reference(), partial(feature.loss, batch=batch))
        with torch.autocast(device.type, torch.bfloat16):
            on_gpu = feature.reference().to(device, torch.bfloat16 if fsdp else None)
            plain = step(on_gpu, partial(feature.loss, batch=on_device(batch)))
        trainer = train(folder, feature, batch, fsdp)
        try:
            assert_as_exact(trainer.result, plain, exact)
            assert len(trainer.waits) <= feature.waits, "\n".join(trainer.waits)
        except AssertionError as error:
            error.add_note(f"The feature is {name!r}.")
            raise


def by_options():
    """A process takes its options once, so each job runs the features that have the same."""
    groups = defaultdict(list)
    for name in available():
        groups[repr(FEATURES[name].options)].append(name)
    stock, *others = groups.values()
    return [stock[::2], stock[1::2], *others]


# The quick suite has each feature once, under FSDP2 and DDP in turns.
@pytest.mark.parametrize(
    ("names", "fsdp"),
    [
        pytest.param(names, fsdp, id=f"{names[0]}-{fsdp=}", marks=[pytest.mark.slow] * (number % 2 == fsdp))
        for number, names in enumerate(by_options())
        for fsdp in (True, False)
    ],
)
def test_each_feature_is_exact_and_makes_no_new_wait(device, fresh_ranks, tmp_path, names, fsdp):
    fresh_ranks(2, check_features, str(tmp_path), names, fsdp, FEATURES[names[0]].options)
