"""Dynamic context parallelism on the device, where integers travel on the host and vectors on the device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ringspan
from tests.device.common import assert_as_exact, on_device, waits_of
from tests.support import devices
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import packed_batch, padded_batch, plain_batch, step, tiny_model
from tests.support.prefixes import shared_batch

TEXT = [plain_batch(1, 200, 1), padded_batch([9, 20], "right", 2)]
CASES = {
    "text": lambda: (tiny_model(), TEXT),
    "packed": lambda: (tiny_model(), [packed_batch([3, 9]), packed_batch([100, 1, 40], 1)]),
    "prefixes": lambda: (tiny_model(), [shared_batch(["PA", "PB"]), shared_batch(["PC", "PD"])]),
    "images": lambda: (model := media_model("qwen3_vl"), [media_batch(model, [3, 2, 3]), media_batch(model, seed=1)]),
}


def balanced(model, backend):
    model = ringspan.balance(model.to(devices.current()))
    return DistributedDataParallel(model) if backend == "ddp" else fully_shard(model)


def loss_in_bf16(model, batch):
    with torch.autocast("cuda", torch.bfloat16):
        return model(**on_device(batch)).loss


def check_a_step(case, backend):
    model, batches = CASES[case]()

    def mean_gradients(model, loss):
        model.zero_grad()
        return step(model, lambda model: sum(loss(model, batch) for batch in batches) / 2)

    exact = mean_gradients(model, lambda model, batch: model(**batch).loss)
    plain = mean_gradients(CASES[case]()[0].to(devices.current()), loss_in_bf16)
    result = step(balanced(model, backend), partial(loss_in_bf16, batch=batches[dist.get_rank()]))
    dist.all_reduce(result["loss"].div_(2))
    assert_as_exact({name.removeprefix("module."): x for name, x in result.items()}, plain, exact)


@pytest.mark.parametrize(
    ("case", "backend"), [("text", "fsdp"), ("images", "ddp"), slow("packed", "ddp"), slow("prefixes", "fsdp")]
)
def test_a_pooled_step(device, ranks, case, backend):
    ranks(2, check_a_step, case, backend)


def count_waits():
    model, batch = balanced(tiny_model(), "ddp"), on_device(TEXT[dist.get_rank()])
    waits = waits_of(lambda: model(**batch).loss.backward())
    return [place for place in waits.places if " at ringspan" in place]


@pytest.mark.simulated_only
def test_the_host_waits_for_the_batch_and_for_the_scales_of_the_losses(device, ranks):
    for batch, scales in ranks(2, count_waits):
        assert "host_copies" in batch
        assert "tiling" in scales
