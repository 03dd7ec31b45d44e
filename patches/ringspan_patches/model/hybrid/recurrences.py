"""Convolutions and recurrences on the ring: tokens are traded for heads around the model's own kernel.

A rank then has whole rows, in order, of its share of the heads or channels, which are independent.
Each function here takes the kernel that it stands in for, a `Scan`, and the kernel's own arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.collectives import HeadExchange

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Scan:
    exchange: HeadExchange | None  # None in a probe, where the kernel is skipped
    spans: Sequence[int] = ()  # the lengths of the stretches that each start from an empty state

    def __call__(self, kernel: Kernel, streams: Sequence[Tensor], weights: Sequence[Tensor | None] = ()) -> Tensor:
        """`kernel(*streams, *weights)`, for streams [1, local tokens, heads, ...] and weights [heads, ...].

        The result has the first stream's shape.
        """
        if self.exchange is None:
            return streams[0]
        rank, ranks = self.exchange.transport.rank, self.exchange.transport.size
        (_, tokens, heads, *_), count = streams[0].shape, self.exchange.counts[rank]
        streams = [self.exchange.to_heads(_grouped(x[:, :count], heads, ranks)) for x in streams]
        weights = [None if x is None else x.tensor_split(ranks)[rank] for x in weights]
        if streams[0].numel():
            stretches = zip(*(x.split(list(self.spans), dim=1) for x in streams), strict=True)
            out = torch.cat([kernel(*stretch, *weights) for stretch in stretches], dim=1)
            out = out.to(streams[0].dtype)  # all ranks must send one dtype
        else:  # no head for this rank, but the others wait for it in the backward too
            out = streams[0] + sum(x.sum().to(streams[0].dtype) for x in (*streams, *weights) if x is not None)
        out = self.exchange.to_tokens(out, heads)
        return out if tokens == count else pad(out, (0, 0) * (out.ndim - 2) + (0, tokens - count))


def _grouped(x: Tensor, heads: int, ranks: int) -> Tensor:
    """Repeat a stream that groups of heads share, just enough for it to be split as the heads are."""
    groups = math.lcm(x.shape[2], ranks)
    groups = heads if heads % groups else groups
    return x if groups == x.shape[2] else x.repeat_interleave(groups // x.shape[2], dim=2)


def convolution(
    kernel: Kernel, scan: Scan, x: Tensor, weight: Tensor, bias: Tensor | None = None, **rest: Any
) -> Tensor:
    def on_channels(x: Tensor, *weights: Tensor | None) -> Tensor:
        return kernel(x.mT.contiguous(), *weights, **rest).mT

    return scan(on_channels, [x.mT], [weight, bias]).mT


def delta_rule(
    kernel: Kernel, scan: Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **rest: Any
) -> tuple[Tensor, None]:
    def on_heads(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return kernel(q, k, v, g=g, beta=beta, **rest)[0]

    return scan(on_heads, [v, q, k, g, beta]), None


def mamba2(
    kernel: Kernel,
    scan: Scan,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    def on_heads(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor) -> Tensor:
        return kernel(x, dt, A, B, C, D=D, dt_bias=dt_bias, **rest)

    return scan(on_heads, [x, dt, B, C], [A, D, dt_bias])


def decline(*_: Any, **__: Any) -> None:
    """Mamba-2's all-in-one kernel leaves no room for an exchange. None makes the layer go step by step."""


# By the names that the kernels have in transformers' modelling files.
STAND_INS: dict[str, Kernel] = {
    "causal_conv1d_fn": convolution,
    "torch_chunk_gated_delta_rule": delta_rule,
    "mamba2_chunk_scan": mamba2,
    "mamba2_split_conv1d_scan_combined": decline,
}
