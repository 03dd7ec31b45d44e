"""torch's own copy of FlashAttention 2, which needs no other package."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring
from ringspan.kernels.varlen import CAUSAL, NO_LIMIT, VarlenCall, VarlenKernel


class FlashKernel(VarlenKernel):
    name = "flash"
    generations = range(8, 100)

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return super().supports(q, v, scoring) and not scoring.softcap

    def flat_forward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        return torch.ops.aten._flash_attention_forward(*operands, return_debug_mask=False, **_arguments(call, scoring))

    def flat_backward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        no_dropout = _unused_random_state(operands[0].device)
        return torch.ops.aten._flash_attention_backward(
            *operands, rng_state=no_dropout, unused=no_dropout, **_arguments(call, scoring)
        )


@cache
def _unused_random_state(device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.uint64, device=device)


def _arguments(call: VarlenCall, scoring: Scoring) -> dict[str, Any]:
    left, right = call.window
    if left != NO_LIMIT and right == NO_LIMIT:  # the op needs both sides of a window
        right = call.max_keys
    return {
        "cum_seq_q": call.cu_queries,
        "cum_seq_k": call.cu_keys,
        "max_q": call.max_queries,
        "max_k": call.max_keys,
        "dropout_p": 0.0,
        "is_causal": call.window == CAUSAL,
        "scale": scoring.scale,
        "window_size_left": left,
        "window_size_right": right,
    }
