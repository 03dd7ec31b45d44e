"""torch's fused flash attention for the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ringspan.engine.tiles import Tile, Tiles
from ringspan.kernels.base import Kernel, Scoring, TileCall, widen

_MASKED_SIDE = 256


class CpuKernel(Kernel[TileCall]):
    name = "cpu"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return q.device.type == "cpu" and not scoring.softcap and not scoring.dropout

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        return (TileCall.of(piece) for tile in tiles for piece in _pieces(tile))

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *(x.transpose(1, 2) for x in widen(q, k, v)), **_arguments(call.tile, q, scoring)
        )
        return out.transpose(1, 2)[..., : v.shape[-1]], lse.transpose(1, 2)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(x.transpose(1, 2) for x in (*widen(grad, q, k, v, out), lse)), **_arguments(call.tile, q, scoring)
        )
        dq, dk, dv = (x.transpose(1, 2) for x in grads)
        return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]]


def _pieces(tile: Tile) -> Iterator[Tile]:
    """The op knows rectangles and top-left triangles. A window's far edge needs a mask, so it is cut small."""
    strips = tile.blocks(_MASKED_SIDE, tile.k_stop) if tile.cuts_low else [tile]
    for strip in strips:
        diagonal = strip.q_start + strip.high if strip.cuts_high else strip.k_stop
        edge = strip.q_stop - 1 + strip.low if strip.cuts_low else strip.k_start
        if edge > diagonal:  # a window narrower than the strip
            yield strip
            continue
        for start, stop in (strip.k_start, edge), (edge, diagonal), (diagonal, strip.k_stop):
            yield from strip.crop(strip.q_start, strip.q_stop, start, stop)


def _arguments(tile: Tile, q: Tensor, scoring: Scoring) -> dict[str, Any]:
    mask = None
    if tile.cuts_low or (tile.cuts_high and tile.q_start + tile.high != tile.k_start):
        hidden = tile.hidden(q.device)
        mask = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)  # silently wrong in any other dtype
    return {"dropout_p": 0.0, "is_causal": tile.cuts_high and mask is None, "attn_mask": mask, "scale": scoring.scale}
