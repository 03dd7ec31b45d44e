"""Logits beside labels in an accelerate loop, against plain torch in one process."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ringspan import UnsupportedError
from ringspan_patches.model.head.deferred import DeferredOutputs
from tests.integrations.common import weights
from tests.integrations.test_accelerate import make_accelerator
from tests.model.test_lazy_outputs import with_z_loss
from tests.model.test_padding import LEFT, with_sdpa
from tests.support.models import assert_same, plain_batch

pytestmark = pytest.mark.slow
UNPADDED = plain_batch(3, 30)


def read_after_the_backward(model, backward):
    outputs = model(**UNPADDED)
    backward(outputs.loss)
    return outputs.logits.detach().square().mean()


def train(model, optimizer, backward):
    """The logits are not read; read with gradients, with and without padding; used alone; and read for a metric."""
    losses = [
        lambda model: model(**LEFT).loss,
        *map(with_z_loss, (UNPADDED, LEFT, LEFT)),
        lambda model: model(**UNPADDED).logits.square().mean(),
    ]
    results = []
    for loss in *losses, None, losses[0]:
        results.append(loss(model) if loss else read_after_the_backward(model, backward))
        if loss:
            backward(results[-1])
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": torch.stack(results).detach()} | weights(model)


def prepared(accelerator, model):
    if accelerator.state.deepspeed_plugin:
        accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 3
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.03))


def check_training(folder, backend):
    model, plain = with_sdpa(), with_sdpa()
    expected = train(plain, torch.optim.SGD(plain.parameters(), 0.03), torch.Tensor.backward)
    model, optimizer = prepared(accelerator := make_accelerator(backend, 2), model)
    if backend.startswith("zero"):  # accelerate's backward would step at once
        optimizer.step, accelerator.backward = model.step, model.backward
    assert_same(train(model, optimizer, accelerator.backward), expected)

    outputs = model(**UNPADDED)
    accelerator.backward(outputs.loss)
    optimizer.step()
    with pytest.raises(UnsupportedError, match="have changed since their forward"):
        outputs.logits.argmax(-1)


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_training(job, backend):
    job(2, check_training, backend)


def check_mixed_precision(folder, backend):
    model = get_peft_model(with_sdpa(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model, _ = prepared(accelerator := make_accelerator(backend, 2, mixed_precision="bf16"), model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeferredOutputs, "_begin_a_read", None)
        accelerator.backward(model(**LEFT).loss)
    lazy, eager = model(**LEFT).logits, model(**LEFT, output_logits=True).logits
    torch.testing.assert_close(lazy + 0, eager)
    accelerator.backward(lazy.square().mean())


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_the_conversion_to_fp32_is_no_read(job, backend):
    job(2, check_mixed_precision, backend)
