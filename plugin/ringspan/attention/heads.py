"""Attention's weights that belong to heads, and cutting a call into passes over the heads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ringspan.options import Options


class HeadWeights(NamedTuple):
    """Each has the heads, one after the other, along its last axis."""

    sinks: Tensor | None  # as in `Operands`
    expansion: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadWeights":
        return HeadWeights(*(None if x is None else function(x) for x in self))

    def of_heads(self, part: slice, heads: int) -> "HeadWeights":
        return self.map(lambda x: x.unflatten(-1, (heads, -1))[..., part, :].flatten(-2))


class Pass(NamedTuple):
    """Some heads of one call."""

    by_query: Sequence[Tensor]  # such as q: [batch, tokens, those heads, ...]
    by_key: Sequence[Tensor]
    weights: HeadWeights


def passes(by_query: list[Tensor], by_key: list[Tensor], weights: HeadWeights, options: Options) -> list[Pass]:
    """As `tile_kv_heads` asks. A latent stands for one K/V head for each query head, and is part of every pass."""
    is_latent, degree = weights.expansion is not None, options.head_parallel
    heads = by_query[0].shape[2]
    kv_heads = heads if is_latent else by_key[0].shape[2]
    if heads % degree or (kv_heads % degree and degree % kv_heads):
        raise ValueError(
            f"head_parallel={degree} cannot split {heads} heads with {kv_heads} K/V heads. "
            "Choose a degree that divides both; 1 always works."
        )
    kv_heads_per_pass = options.tile_kv_heads * degree  # each rank of a group then gets `tile_kv_heads`
    if not 0 < kv_heads_per_pass < kv_heads:
        return [Pass(by_query, by_key, weights)]
    size = kv_heads_per_pass * (heads // kv_heads)
    query_parts = list(zip(*(x.split(size, dim=2) for x in by_query), strict=True))
    split_keys = (([x] * len(query_parts) if is_latent else x.split(kv_heads_per_pass, dim=2)) for x in by_key)
    weight_parts = (weights.of_heads(slice(first, first + size), heads) for first in range(0, heads, size))
    return list(map(Pass, query_parts, zip(*split_keys, strict=True), weight_parts))
