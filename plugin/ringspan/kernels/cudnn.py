"""cuDNN's fused attention, through torch: on Hopper and Blackwell, the fastest that needs no other package.

Before 9.15.1, cuDNN is wrong for sides that 128 does not divide. It also builds a graph for each new shape. So it
gets the core of a tile, whose sides are round numbers, and FlashAttention gets the thin edges:

    c c c c f       c . . . .
    c c c c f       c c . . .
    c c c c f       c c c . .
    f f f f f       c c c c .
                    f f f f f
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import HALF_PRECISION, Kernel, Scoring, TileCall
from ringspan.kernels.dense import gpu_operands, needs_mask, pieces, shaped_like
from ringspan.kernels.flash import FlashKernel
from ringspan.kernels.varlen import VarlenCall
from ringspan.schedule.tiles import Tile, Tiles

_MULTIPLE = 128
_SIZES_PER_DOUBLING = 16  # so that cores recur from batch to batch, and lose at most 1/16 of a side
_FOR_EDGES = FlashKernel()


class CudnnKernel(Kernel[TileCall | VarlenCall]):
    name = "cudnn"
    generations = (9, 10)

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return (
            q.dtype in HALF_PRECISION
            and max(q.shape[-1], v.shape[-1]) <= 128
            and not (scoring.softcap or scoring.dropout)
            and torch.backends.cuda.cudnn_sdp_enabled()
            and not torch.are_deterministic_algorithms_enabled()
        )

    def covers(self, all_tiles: Sequence[Tiles]) -> bool:
        """Rows of one document with no window. The shapes of packed rows are too many."""
        if not all(len(tiles.table) <= 1 for tiles in all_tiles):
            return False
        found = [tile for tiles in all_tiles for tile in tiles]
        return not any(map(needs_mask, found)) and any(min(map(_core_side, _sides(tile))) for tile in found)

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall | VarlenCall]:
        for piece in (piece for tile in tiles for piece in pieces(tile)):
            queries, keys = (0, 0) if needs_mask(piece) else map(_core_side, _sides(piece))
            q_cut, k_cut = (piece.q_start + queries, piece.k_start + keys) if queries and keys else (0, 0)
            yield from map(TileCall.of, piece.crop(0, q_cut, 0, k_cut))
            for edge in *piece.crop(0, q_cut, k_cut, piece.k_stop), *piece.crop(q_cut, piece.q_stop, 0, piece.k_stop):
                yield from _FOR_EDGES.calls(Tiles.of([edge]), batch, device)

    def forward(
        self, call: TileCall | VarlenCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        if isinstance(call, VarlenCall):
            return _FOR_EDGES.forward(call, q, k, v, scoring)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *gpu_operands(q, k, v), compute_log_sumexp=True, **_arguments(call.tile, scoring)
        )
        return shaped_like(out, v), lse.flatten(2).transpose(1, 2)

    def backward(
        self,
        call: TileCall | VarlenCall,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(call, VarlenCall):
            return _FOR_EDGES.backward(call, grad, q, k, v, out, lse, scoring)
        no_dropout = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *gpu_operands(grad, q, k, v, out),
            lse.transpose(1, 2).clone(memory_format=torch.contiguous_format)[..., None],  # a slice may be unaligned
            philox_seed=no_dropout,
            philox_offset=no_dropout,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[1],
            max_k=k.shape[1],
            **_arguments(call.tile, scoring),
        )
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


def _sides(tile: Tile) -> tuple[int, int]:
    return tile.query_count, tile.key_count


def _core_side(side: int) -> int:
    if side % _MULTIPLE == 0:
        return side
    unit = max(_MULTIPLE, 2 ** (side.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return side // unit * unit


def _arguments(tile: Tile, scoring: Scoring) -> dict[str, Any]:
    return {"attn_bias": None, "dropout_p": 0.0, "is_causal": tile.cuts_high, "scale": scoring.scale}
