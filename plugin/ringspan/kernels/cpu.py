"""torch's fused flash attention for the CPU."""

from typing import Any

import torch
from torch import Tensor

from ringspan.engine.tiles import Tile
from ringspan.kernels.base import Scoring, TileCall, widen
from ringspan.kernels.dense import DenseKernel, additive_mask, needs_mask, shaped_like


class CpuKernel(DenseKernel):
    name = "cpu"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return q.device.type == "cpu" and not scoring.softcap and not scoring.dropout

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *(x.transpose(1, 2) for x in widen(q, k, v)), **_arguments(call.tile, q, scoring)
        )
        return shaped_like(out, v), lse.transpose(1, 2)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(x.transpose(1, 2) for x in (*widen(grad, q, k, v, out), lse)), **_arguments(call.tile, q, scoring)
        )
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


def _arguments(tile: Tile, q: Tensor, scoring: Scoring) -> dict[str, Any]:
    mask = additive_mask(tile, q) if needs_mask(tile) else None
    return {"dropout_p": 0.0, "is_causal": tile.cuts_high and mask is None, "attn_mask": mask, "scale": scoring.scale}
