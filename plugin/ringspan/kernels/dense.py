"""What torch's dense attention ops share: one tile a call, [batch, heads, rows, dim], causal from the top left."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ringspan.kernels.base import Kernel, TileCall, widen
from ringspan.schedule.tiles import Tile, Tiles

_MASKED_SIDE = 256


class DenseKernel(Kernel[TileCall]):
    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        return (TileCall.of(piece) for tile in tiles for piece in _pieces(tile))


def _pieces(tile: Tile) -> Iterator[Tile]:
    """The ops know rectangles and top-left triangles. A window's far edge needs a mask, so it is cut small."""
    strips = tile.blocks(_MASKED_SIDE, tile.k_stop) if tile.cuts_low else [tile]
    for strip in strips:
        diagonal = strip.q_start + strip.high if strip.cuts_high else strip.k_stop
        edge = strip.q_stop - 1 + strip.low if strip.cuts_low else strip.k_start
        if edge > diagonal:  # a window narrower than the strip
            yield strip
            continue
        for start, stop in (strip.k_start, edge), (edge, diagonal), (diagonal, strip.k_stop):
            yield from strip.crop(strip.q_start, strip.q_stop, start, stop)


def needs_mask(tile: Tile) -> bool:
    return tile.cuts_low or (tile.cuts_high and tile.q_start + tile.high != tile.k_start)


def additive_mask(tile: Tile, q: Tensor) -> Tensor:
    """[queries, keys] in q's dtype: in any other, the CPU op is silently wrong."""
    hidden = tile.hidden(q.device)
    return q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def gpu_operands(*tensors: Tensor) -> list[Tensor]:
    """Packed token by token, with one head dim that 8 divides: the GPU ops assume some strides unchecked."""
    return [x.contiguous().transpose(1, 2) for x in widen(*tensors, multiple=8)]


def shaped_like(result: Tensor, operand: Tensor) -> Tensor:
    """An op's result, token-major again and without the padding of its head dim."""
    return result.transpose(1, 2)[..., : operand.shape[-1]]
