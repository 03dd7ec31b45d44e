"""The bytes that a forward and its backward add to a rank, on each rung of the ladder.

bytes             head
                 /\\__/\\            the last layers save their activations, and the backward frees them first
               /       \\_/\\_/\\_    the first ones are checkpointed, and recomputed one at a time
___...---'''''                     time
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ringspan.comm.host_memory import MOST_PREFETCHED
from ringspan.options import Options
from ringspan.planner.activations import Layer
from ringspan.planner.auto.ladder import Rung
from ringspan.planner.job import BF16, FP32, Job, Setup
from ringspan.planner.memory import checkpoint_bytes, head_bytes


@dataclass(frozen=True)
class Load:
    """One rank's part of a batch, and the way in which the model computes."""

    job: Job
    cp: int
    tp: int
    tokens: int  # on this rank
    logits: int  # that are built at once, outside the tiled loss
    sends_latent: bool
    itemsize: int  # of the products' results
    casts_weights: bool  # autocast makes copies of them, and leaves the hidden states in fp32
    adapter_inputs: float  # bytes that a layer's adapters save for each token
    gathers_weights: bool
    new_gradients: int  # bytes of those that the backward will allocate


class Footprint(NamedTuple):
    checkpoints: float  # with all else that the forward leaves, but for `saved`
    saved: float  # by the layers that are not checkpointed
    workspace: float  # what the fullest moment adds to those two, with new gradients


class _Sizes(NamedTuple):
    """Bytes under one set of options."""

    checkpoint: float
    saved: float  # by one layer
    in_a_layer: float  # at the fullest moment of its backward, with what it has saved
    in_the_head: float
    at_the_end: float
    throughout: float


def footprints(load: Load, rungs: list[Rung]) -> list[Footprint]:
    sizes_under = cache(lambda options: _sizes(load, options))
    return [_footprint(load, rung, sizes_under(rung.options)) for rung in rungs]


def _footprint(load: Load, rung: Rung, sizes: _Sizes) -> Footprint:
    layers, first = load.job.shape.layers, rung.checkpointed
    checkpoints, saved = first * sizes.checkpoint, (layers - first) * sizes.saved
    outer = load.job.shape.outer.on_a_rank() / load.job.shape.parameters

    def in_layer(number: int) -> float:
        below = min(number, first) * sizes.checkpoint + max(0, number - first) * sizes.saved
        return below + sizes.in_a_layer + load.new_gradients * (1 - (1 - outer) * number / layers)

    # Between these layers the sum changes linearly, so none of the others is fuller.
    in_layers = map(in_layer, {0, min(first, layers - 1), layers - 1})
    most = max(checkpoints + saved + sizes.in_the_head, *in_layers, sizes.at_the_end + load.new_gradients)
    return Footprint(checkpoints + sizes.throughout, saved, most - checkpoints - saved)


def _sizes(load: Load, options: Options) -> _Sizes:
    job, shape, tokens = load.job, load.job.shape, load.tokens
    setup = Setup(cp=load.cp, tp=load.tp, changes=vars(options))
    layer, wider = Layer(job, setup, tokens, load.sends_latent), load.itemsize / BF16  # the planner counts in bf16
    weights = shape.largest_layer.on_a_rank(load.tp, options.expert_parallel)
    head, trains = shape.vocabulary * shape.width / load.tp, not job.training.lora

    checkpoint = wider * checkpoint_bytes(job, setup, tokens) + layer.hidden * load.casts_weights
    # Under autocast the norms are in fp32, and each product saves its own cast of its input and of its weight.
    casts = (8 * layer.hidden + BF16 * weights * (not trains)) * load.casts_weights
    besides = casts + tokens * load.adapter_inputs
    in_a_layer = wider * layer.most() + besides + load.itemsize * weights * trains
    # An adapter in fp32 makes its result, a scaled copy and their sum with the frozen layer's.
    in_a_layer += 3 * FP32 * tokens * layer.tile_share * max(shape.width, shape.mlp_width) * (not trains)
    in_a_layer += checkpoint * (options.offload and checkpoint <= MOST_PREFETCHED)
    head_gradient = (FP32 if load.casts_weights else load.itemsize) * head * trains
    in_the_head = wider * head_bytes(job, setup, layer) + load.logits * (load.itemsize + 3 * FP32) + 2 * head_gradient

    # FSDP and ZeRO-3 gather a layer and the next one, and reduce the gradients of the one before in fp32.
    gathered = (3 * load.itemsize + 2 * FP32 * trains) * weights * load.gathers_weights
    reduced = 2 * FP32 * shape.outer.on_a_rank(load.tp) * trains * load.gathers_weights
    cached_casts = BF16 * (shape.layers * weights * trains + head) * load.casts_weights
    return _Sizes(
        checkpoint=0 if options.offload else checkpoint,
        saved=wider * layer.kept() + besides,
        in_a_layer=in_a_layer + head_gradient + gathered,
        in_the_head=in_the_head + gathered,
        at_the_end=2 * head_gradient + reduced + wider * layer.hidden,
        throughout=cached_casts + tokens * (40 + 2 * FP32 * shape.head_dim),  # with token IDs and RoPE's angles
    )
