"""cuDNN's fused attention, through torch: on Hopper and Blackwell, the fastest that needs no other package."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import HALF_PRECISION, Scoring, TileCall
from ringspan.kernels.dense import DenseKernel, gpu_operands, needs_mask, shaped_like
from ringspan.schedule.tiles import Tile, Tiles


class CudnnKernel(DenseKernel):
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
        """cuDNN builds a graph for each new shape, so it gets rows of one document, whose shapes recur."""
        one_tile_each = bool(all_tiles) and all(len(tiles.table) <= 1 for tiles in all_tiles)
        return one_tile_each and all(_is_regular(tile) for tiles in all_tiles for tile in tiles)

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *gpu_operands(q, k, v), compute_log_sumexp=True, **_arguments(call.tile, scoring)
        )
        return shaped_like(out, v), lse.flatten(2).transpose(1, 2)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_dropout = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *gpu_operands(grad, q, k, v, out),
            lse.transpose(1, 2).contiguous()[..., None],
            philox_seed=no_dropout,
            philox_offset=no_dropout,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[1],
            max_k=k.shape[1],
            **_arguments(call.tile, scoring),
        )
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


def _is_regular(tile: Tile) -> bool:
    """No window, and sides that 128 divides: before 9.15.1, cuDNN has a bug at other lengths."""
    return not needs_mask(tile) and tile.query_count % 128 == 0 and tile.key_count % 128 == 0


def _arguments(tile: Tile, scoring: Scoring) -> dict[str, Any]:
    return {"attn_bias": None, "dropout_p": 0.0, "is_causal": tile.cuts_high, "scale": scoring.scale}
