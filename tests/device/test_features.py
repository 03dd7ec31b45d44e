"""Each feature through `parallelize`, against the untouched model in fp32 on the CPU."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import ringspan
from tests import simulated
from tests.device.common import assert_as_exact, on_device, waits_of
from tests.device.features import FEATURES, available
from tests.support import devices
from tests.support.models import step


def check_feature(name, data_parallel, dtype):
    """FSDP2 computes in `dtype` itself, and DDP does under autocast."""
    feature, device = FEATURES[name], devices.current()
    batch = feature.batch()
    exact = step(feature.reference(), partial(feature.loss, batch=batch))
    batch = on_device(batch)

    def loss(model):
        with torch.autocast(device.type, dtype) if data_parallel == "ddp" else nullcontext():
            return feature.loss(model, batch)

    plain = step(feature.reference().to(device, None if data_parallel == "ddp" else dtype), loss)
    precision = {} if data_parallel == "ddp" else {"compute_dtype": dtype}
    mesh = ringspan.init_mesh(cp=2)
    model = ringspan.parallelize(feature.model(), mesh, data_parallel, **precision, **feature.options)
    assert_as_exact(step(model, loss), plain, exact)
    if dtype == torch.bfloat16 and simulated.is_running():  # the kernels that serve fp32 are not the fast ones
        waits = waits_of(lambda: loss(model).backward()).ours
        assert len(waits) <= feature.waits, "\n".join(waits)


@pytest.mark.parametrize("name", available())
@pytest.mark.parametrize(
    ("data_parallel", "dtype"),
    [("fsdp", torch.bfloat16), ("ddp", torch.bfloat16), ("fsdp", torch.float32)],
    ids=["fsdp-bf16", "ddp-bf16", "fsdp-fp32"],
)
def test_a_feature_is_exact_and_makes_no_new_wait(device, ranks, name, data_parallel, dtype):
    ranks(2, check_feature, name, data_parallel, dtype)
