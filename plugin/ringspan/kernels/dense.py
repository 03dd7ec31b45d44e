"""What torch's dense attention ops share: one tile a call, [batch, heads, tokens, dim], causal from the top left."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ringspan.kernels.base import Kernel, TileCall, narrow, widen
from ringspan.schedule.tiles import Tile, Tiles

_MASKED_SIDE = 256  # the most queries in a piece that needs an explicit mask


class DenseKernel(Kernel[TileCall]):
    """Each call is a full rectangle, a triangle from the top left, or a small piece for which `needs_mask` holds.

    In plain torch, `call.tile.hidden(device)` is true where a query must not see a key. A library's kernel is faster
    without a mask, so give it `additive_mask(tile, q)` only if `needs_mask(tile)`. Any other tile is causal if
    `tile.cuts_high`, and else a full rectangle.
    """

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        return (TileCall.of(piece) for tile in tiles for piece in pieces(tile))


def pieces(tile: Tile) -> Iterator[Tile]:
    """Cut a tile into what the ops know. Under a window, each strip of queries falls into three pieces:

    m m m # # # c . . .     m  the window's far edge, which needs a mask and so is kept small
    . m m # # # c c . .     #  a full rectangle
    . . m # # # c c c .     c  a causal triangle
    . . . # # # c c c c
    """
    strips = tile.split(_MASKED_SIDE, tile.key_count) if tile.cuts_low else [tile]
    for strip in strips:
        full_start = strip.q_stop - 1 + strip.low if strip.cuts_low else strip.k_start
        full_stop = strip.q_start + strip.high if strip.cuts_high else strip.k_stop
        if full_start > full_stop:  # a window narrower than the strip
            yield strip
            continue
        for start, stop in (strip.k_start, full_start), (full_start, full_stop), (full_stop, strip.k_stop):
            yield from strip.crop(strip.q_start, strip.q_stop, start, stop)


def needs_mask(tile: Tile) -> bool:
    """Whether the tile is neither a full rectangle nor what the ops call causal."""
    starts_top_left = tile.q_start + tile.high == tile.k_start
    return tile.cuts_low or (tile.cuts_high and not starts_top_left)


def additive_mask(tile: Tile, q: Tensor) -> Tensor:
    """[queries, keys] in q's dtype: in any other, the CPU op is silently wrong."""
    hidden = tile.hidden(q.device)
    return q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def gpu_operands(*tensors: Tensor) -> list[Tensor]:
    """Packed token by token, with one head dim that 8 divides: the GPU ops assume some strides unchecked."""
    return [_heads_first(x.contiguous()) for x in widen(*tensors, multiple=8)]


def _heads_first(x: Tensor) -> Tensor:
    """`transpose` would leave a batch of one with any stride, and cuDNN builds a graph for each."""
    batch, tokens, heads, dim = x.shape
    return x.as_strided((batch, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1))


def shaped_like(result: Tensor, operand: Tensor) -> Tensor:
    """An op's result, token-major again and without the padding of its head dim."""
    return narrow(result.transpose(1, 2), operand)
