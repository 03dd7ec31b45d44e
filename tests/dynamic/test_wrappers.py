"""`ringspan.balance` in a loop of the user's own, under their DDP or FSDP."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

import ringspan
from ringspan.training import Meter
from ringspan_patches.attach import enable_activation_checkpointing
from tests.support.breadth import cases
from tests.support.media import media_batch, media_model
from tests.support.models import assert_same, gradients, packed_batch, padded_batch, plain_batch, shards_of, tiny_model

BATCHES = [  # by micro-step and rank. The last micro-step is balanced.
    [plain_batch(1, 120, 1), padded_batch([9, 20], "left", 2), packed_batch([5, 1, 17], 3)],
    [plain_batch(2, 8, 4), plain_batch(1, 3, 5), padded_batch([150, 4], "right", 6)],
    [plain_batch(1, 30, seed) for seed in range(3)],
]


def wrap(model, backend):
    if backend == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=hasattr(model.config, "vision_config"))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def text_loss(model, micro_step, rank):
    return model(**BATCHES[micro_step][rank]).loss * [1.0, 0.0, 2.5][rank]


def loss_with_one_reader(model, micro_step, rank):
    outputs = model(**BATCHES[micro_step][rank])
    return outputs.loss + outputs.logits.square().mean() if rank == 1 else outputs.loss


def image_loss(model, micro_step, rank):
    images = [[3, 2, 3], [], [1]][rank] if micro_step else []
    return model(**media_batch(media_model("llava"), images, seed=rank + 3 * micro_step)).loss


CASES = {
    "text": (partial(tiny_model, tie_word_embeddings=True), text_loss),
    "one reader": (partial(tiny_model, attention="sdpa"), loss_with_one_reader),
    "checkpointed": (tiny_model, text_loss),
    "images": (partial(media_model, "llava"), image_loss),
}


def accumulate(backend, case):
    build, loss_of = CASES[case]
    model, losses = ringspan.balance(build()), []
    if case == "checkpointed":
        enable_activation_checkpointing(model)
    shards, wrapped = shards_of(model), wrap(model, backend)
    for micro_step in range(3):
        if backend == "ddp":
            wrapped.require_backward_grad_sync = micro_step == 2
        losses.append(loss_of(wrapped, micro_step, dist.get_rank()))
        losses[-1].backward()
    return {"loss": torch.stack(losses).detach()} | gradients(model), [shard.transport.size for shard in shards]


@pytest.mark.parametrize(
    ("backend", "case"),
    cases(["ddp", "fsdp"], CASES, quick=[("ddp", "text"), ("fsdp", "one reader"), ("fsdp", "images")]),
)
def test_accumulated_gradients_equal_plain_data_parallelism(ranks, backend, case):
    build, loss_of = CASES[case]
    model = build()
    losses = torch.stack([torch.stack([loss_of(model, each, rank) for each in range(3)]) for rank in range(3)])
    (losses.sum() / 3).backward()
    for rank, (result, sizes) in enumerate(ranks(3, accumulate, backend, case)):
        assert_same(result, {"loss": losses[rank].detach()} | gradients(model))
        assert sizes.count(3) == 2, "one of the micro-steps is balanced"


def evaluate(backend):
    model = wrap(ringspan.balance(tiny_model(attention="sdpa")), backend).eval()
    with torch.no_grad():
        if backend == "fsdp":
            return model(**BATCHES[0][dist.get_rank()]).logits.clone()
        return model.module(**BATCHES[0][1]).logits if dist.get_rank() == 1 else None


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_evaluation(ranks, backend):
    torch.testing.assert_close(ranks(3, evaluate, backend)[1], tiny_model(attention="sdpa")(**BATCHES[0][1]).logits)


def miss_a_step():
    model = ringspan.balance(tiny_model(), timeout=2)
    if dist.get_rank() == 1:
        return time.sleep(4)
    with pytest.raises(ringspan.RingError) as error:
        model(**BATCHES[0][0])
    return str(error.value)


def test_a_rank_that_misses_a_step_is_named(ranks):
    assert "rank 1" in ranks(2, miss_a_step, nccl_safe=False)[0].lower()
    ranks.close()


def read_a_meter():
    model, meter = ringspan.balance(tiny_model()), Meter()
    model(**BATCHES[0][dist.get_rank()]).loss.backward()
    return meter.read().as_dict()


def test_the_log_has_the_balance_before_and_after(ranks):
    figures = ranks(3, read_a_meter)[0]
    assert figures["balance_before_pooling"] < 0.5
    assert figures["balance"] > 0.9
