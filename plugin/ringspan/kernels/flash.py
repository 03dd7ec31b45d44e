"""torch's fused flash attention for CUDA."""

from typing import Any

import torch
from torch import Tensor

from ringspan.engine.tiles import Tiles
from ringspan.kernels.base import Kernel, Scoring, widen
from ringspan.kernels.varlen import CAUSAL, VarlenCall, varlen_calls


class FlashKernel(Kernel[VarlenCall]):
    name = "flash"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return (
            (q.is_meta or (q.is_cuda and torch.cuda.get_device_capability(q.device) >= (8, 0)))
            and q.dtype in (torch.float16, torch.bfloat16)
            and max(q.shape[-1], v.shape[-1]) <= 256
            and not scoring.softcap
            and not scoring.dropout
        )

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> list[VarlenCall]:
        return list(varlen_calls(tiles, batch, device))

    def forward(self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            *_flat(q, k, v), return_debug_mask=False, **_arguments(call, scoring)
        )
        return out.unflatten(0, q.shape[:2])[..., : v.shape[-1]], lse.T.unflatten(0, q.shape[:2])

    def backward(
        self,
        call: VarlenCall,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_dropout = q.new_empty(2, dtype=torch.uint64)
        grads = torch.ops.aten._flash_attention_backward(
            *_flat(grad, q, k, v, out),
            lse.flatten(0, 1).T.contiguous(),
            rng_state=no_dropout,
            unused=no_dropout,
            **_arguments(call, scoring),
        )
        dq, dk, dv = (dx.unflatten(0, x.shape[:2])[..., : x.shape[-1]] for dx, x in zip(grads, (q, k, v), strict=True))
        return dq, dk, dv


def _flat(*tensors: Tensor) -> list[Tensor]:
    return [x.flatten(0, 1) for x in widen(*tensors, multiple=8)]


def _arguments(call: VarlenCall, scoring: Scoring) -> dict[str, Any]:
    left, right = call.window
    if left is not None and right is None:
        right = call.max_keys
    return {
        "cum_seq_q": call.cu_queries,
        "cum_seq_k": call.cu_keys,
        "max_q": max(call.max_queries, 2),  # 1 selects a decoding path that reshapes the heads
        "max_k": call.max_keys,
        "dropout_p": 0.0,
        "is_causal": call.window == CAUSAL,
        "scale": scoring.scale,
        "window_size_left": -1 if left is None else left,
        "window_size_right": -1 if right is None else right,
    }
