"""torch's fused flash attention for the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring, TileCall, no_keys_lse, widen
from ringspan.kernels.dense import DenseKernel, additive_mask, needs_mask, shaped_like
from ringspan.schedule.tiles import Tile, Tiles

# Measured: narrower strips, or taller ones, lose more to merging than they save.
_STRIP_QUERIES, _STRIP_KEYS = 1024, 128
_IRREGULAR_SIDES = 512, 2048  # the queries and keys of a piece whose mask is built


class CpuKernel(DenseKernel):
    name = "cpu"
    reads_mods = True

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        has_score_mod = scoring.mods and scoring.mods.score
        return q.device.type == "cpu" and not (scoring.softcap or scoring.dropout or has_score_mod)

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        if tiles.is_irregular:
            return (TileCall.of(piece) for tile in tiles for piece in tile.split(*_IRREGULAR_SIDES))
        return (TileCall.of(strip) for call in super().calls(tiles, batch, device) for strip in _strips(call.tile))

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        arguments = _arguments(call.tile, q, scoring)
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *(x.transpose(1, 2) for x in widen(q, k, v)), **arguments
        )
        if scoring.mods:  # the op gives a query without keys a log-sum-exp of 0
            lse.masked_fill_(arguments["attn_mask"].amax(3) < 0, no_keys_lse(lse.dtype))
        return shaped_like(out, v), lse.transpose(1, 2)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(x.transpose(1, 2) for x in (*widen(grad, q, k, v, out), lse)), **_arguments(call.tile, q, scoring)
        )
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


def _strips(tile: Tile) -> Iterator[Tile]:
    """Cut a causal tile into strips, because the op computes in full each block of 512 keys on the diagonal."""
    if not tile.cuts_high or tile.key_count <= 2 * _STRIP_KEYS or needs_mask(tile):
        yield tile
        return
    for band in tile.split(_STRIP_QUERIES, tile.key_count):
        diagonal = band.q_start + band.high  # its first key: all queries see those before it
        yield from band.crop(band.q_start, band.q_stop, band.k_start, diagonal)
        for start in range(diagonal, band.k_stop, _STRIP_KEYS):
            yield from band.crop(band.q_start, band.q_stop, start, start + _STRIP_KEYS)


def _arguments(tile: Tile, q: Tensor, scoring: Scoring) -> dict[str, Any]:
    mask = additive_mask(tile, q) if needs_mask(tile) or scoring.mods else None
    if mask is not None and scoring.mods and scoring.mods.mask:
        mask = mask.where(scoring.mods.mask.on_grid(*scoring.mods.indices()), -torch.inf)[None].contiguous()
    return {"dropout_p": 0.0, "is_causal": tile.cuts_high and mask is None, "attn_mask": mask, "scale": scoring.scale}
