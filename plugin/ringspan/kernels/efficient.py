"""torch's memory-efficient attention: the only fused kernel for fp32, and for GPUs older than Ampere."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.base import HALF_PRECISION, Scoring, TileCall, round_up
from ringspan.kernels.dense import DenseKernel, additive_mask, gpu_operands, needs_mask, shaped_like
from ringspan.schedule.tiles import Tile


class EfficientKernel(DenseKernel):
    name = "efficient"
    generations = range(5, 100)

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return q.dtype in (torch.float32, *HALF_PRECISION) and not (scoring.softcap or scoring.dropout)

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *gpu_operands(q, _expanded(k, q), _expanded(v, q)),
            compute_log_sumexp=True,
            **_arguments(call.tile, q, scoring),
        )
        return shaped_like(out, v), lse.transpose(1, 2)[:, : q.shape[1]]

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        *operands, out = gpu_operands(grad, q, _expanded(k, q), _expanded(v, q), out)
        padded_lse = lse.new_full((len(q), q.shape[2], round_up(q.shape[1], 32)), torch.inf)  # as the forward does
        padded_lse[..., : q.shape[1]] = lse.transpose(1, 2)
        no_dropout = torch.zeros((), dtype=torch.int64, device="cpu")
        dq, dk, dv, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            *operands,
            out=out,
            logsumexp=padded_lse,
            philox_seed=no_dropout,
            philox_offset=no_dropout,
            grad_input_mask=[True, True, True, False],
            **_arguments(call.tile, q, scoring),
        )
        # Sum over the copies that `_expanded` made of each K/V head.
        dk, dv = (dx.unflatten(1, (k.shape[2], -1)).sum(2) for dx in (dk, dv))
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


def _expanded(x: Tensor, q: Tensor) -> Tensor:
    """Repeat K or V for each query head, because the op has no grouped-query attention."""
    return x if x.shape[2] == q.shape[2] else x.repeat_interleave(q.shape[2] // x.shape[2], dim=2)


def _arguments(tile: Tile, q: Tensor, scoring: Scoring) -> dict[str, Any]:
    bias = None
    if needs_mask(tile):  # the op needs a stride that 8 divides from one query to the next
        keys = tile.key_count
        bias = pad(additive_mask(tile, q), (0, -keys % 8))[:, :keys].expand(len(q), q.shape[2], -1, -1)
    return {"attn_bias": bias, "dropout_p": 0.0, "is_causal": tile.cuts_high and bias is None, "scale": scoring.scale}
