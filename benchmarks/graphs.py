"""How many graphs cuDNN would build in a job, and how much of the attention it would get.

It builds one for each new shape of a forward or a backward call. These are counted on meta tensors, which stand for
an H100's here, because the lengths of a real job are too long to compute without a GPU.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.device_traffic import DIM, HEADS, KV_HEADS, NoLink
from benchmarks.report import Result
from ringspan import Layout, kernels, ring_attention
from ringspan.kernels import cudnn

STEPS, K = 200, 1024
# Each gives a step's sequence length from a random generator and the step's number.
JOBS: dict[str, Callable[[random.Random, int], int]] = {
    "uniform from 1K to 128K": lambda draw, _: draw.randint(K, 128 * K),
    "uniform from 60K to 64K": lambda draw, _: draw.randint(60 * K, 64 * K),
    "log-normal around 16K, cut off at 64K": lambda draw, _: min(int(16 * K * draw.lognormvariate(0, 1)), 64 * K),
    "multiples of 1K up to 128K": lambda draw, _: K * draw.randint(1, 128),
    "always 100,000": lambda *_: 100_000,
    "always 64K": lambda *_: 64 * K,
    "24K, 48K and 96K in turn, with validation at 8K": lambda _, step: (
        8 * K if step % 50 >= 45 else 24 * K << step * 3 // STEPS
    ),
}
_FORWARD = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


class Count(NamedTuple):
    graphs: int
    share: float  # of the forward's query-key pairs that cuDNN computes


def graphs(quick: bool) -> list[Result]:
    results = []
    for name, length_of in list(JOBS.items())[: 1 if quick else None]:
        draw = random.Random(0)
        lengths = [length_of(draw, step) for step in range(10 if quick else STEPS)]
        for cp in 2, 8:
            counts = {"ringspan": count(lengths, cp), 'kernel="cudnn"': count(lengths, cp, "cudnn")}
            setting = f"{len(lengths)} sequences, {name}, cp {cp}"
            results += [
                Result(f"Computed: cuDNN graphs: {setting}", {rival: each.graphs for rival, each in counts.items()}),
                Result(f"Computed: cuDNN's share: {setting}", {rival: each.share for rival, each in counts.items()}),
            ]
    return results


def count(lengths: Iterable[int], cp: int, kernel: str = "auto") -> Count:
    """For rank 1 of a new job that runs one forward and backward at each length."""
    transport, pairs = NoLink(1, cp), 0.0
    on_hopper, new_job = patch.object(kernels, "generation", lambda _: 9), cudnn.LengthHistory()
    with on_hopper, patch.object(cudnn, "_history", new_job), Shapes() as shapes:
        for length in lengths:
            layout = Layout.zigzag([length], cp)
            *leaves, grad = (
                torch.empty(1, layout.counts[1], heads, DIM, dtype=torch.bfloat16, device="meta").transpose(1, 2)
                for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
            )
            leaves = [x.requires_grad_() for x in leaves]
            name = kernel if length >= 512 * cp else "auto"  # cuDNN would be refused
            torch.autograd.grad(ring_attention(*leaves, layout, transport, kernel=name), leaves, grad)
            pairs += float((layout.indices(1) + 1).sum())
    return Count(len(shapes.seen), shapes.pairs / pairs)


class Shapes(TorchDispatchMode):
    """The calls of cuDNN that differ in what torch looks its graphs up by."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[object] = set()
        self.pairs = 0

    def __enter__(self) -> "Shapes":
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (_FORWARD, _BACKWARD):
            named = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
            q, k, v, is_causal = *map(named.get, ("query", "key", "value")), named.get("is_causal", False)
            self.seen.add((op, is_causal, *((x.shape, x.stride()) for x in (q, k, v))))
            queries, keys = q.shape[2], k.shape[2]
            self.pairs += (op is _FORWARD) * (queries * keys - is_causal * keys * (keys - 1) // 2)
        return op(*args, **kwargs or {})
