"""The FlashAttention 2, 3 and 4 packages. They differ in little but names, so one adapter serves them.

Their public functions hide the backward, and the ring has to give it the final output and log-sum-exp.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, metadata
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring
from ringspan.kernels.varlen import CAUSAL, NO_LIMIT, VarlenCall, VarlenKernel


@dataclass(eq=False, kw_only=True)
class FlashPackage(VarlenKernel):
    name: str
    generations: Container[int]
    distribution: str
    module: str
    functions: tuple[str, str]  # forward and backward, as attributes of the module
    extras: tuple[dict[str, Any], dict[str, Any]]  # the keywords that only this package needs
    causal_keyword: str = "causal"
    lse_keyword: str = "softmax_lse"
    no_limit: int | None = NO_LIMIT  # for a side of the window

    @cached_property
    def installed(self) -> bool:
        """Without importing it: that is slow, and the self-check reports a build that fails to load."""
        return any(metadata.distributions(name=self.distribution))

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return self.installed and not q.is_meta and super().supports(q, v, scoring)

    def flat_forward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        forward = attrgetter(self.functions[0])(import_module(self.module))
        return forward(*operands, **self._arguments(call, scoring), **self.extras[0])

    def flat_backward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        backward = attrgetter(self.functions[1])(import_module(self.module))
        grad, q, k, v, out, lse = operands
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        backward(
            **{"dout": grad, "q": q, "k": k, "v": v, "out": out, self.lse_keyword: lse, "dq": dq, "dk": dk, "dv": dv},
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._arguments(call, scoring),
            **self.extras[1],
        )
        return dq, dk, dv

    def _arguments(self, call: VarlenCall, scoring: Scoring) -> dict[str, Any]:
        left, right = (self.no_limit if side == NO_LIMIT else side for side in call.window)
        return {
            "cu_seqlens_q": call.cu_queries,
            "cu_seqlens_k": call.cu_keys,
            "max_seqlen_q": call.max_queries,
            "max_seqlen_k": call.max_keys,
            "softmax_scale": scoring.scale,
            "softcap": scoring.softcap or 0.0,
            self.causal_keyword: call.window == CAUSAL,
            "window_size_left": left,
            "window_size_right": right,
        }


FLASH_2 = FlashPackage(
    name="flash2",
    generations=range(8, 100),
    distribution="flash-attn",
    module="flash_attn.flash_attn_interface",
    functions=("_flash_attn_varlen_forward", "_flash_attn_varlen_backward"),
    extras=({"dropout_p": 0.0}, {"dropout_p": 0.0, "alibi_slopes": None}),
)

# The ops that the module registers, because its Python wrappers have changed their keywords.
FLASH_3 = FlashPackage(
    name="flash3",
    generations=(9,),
    distribution="flash-attn-3",
    module="flash_attn_interface",
    functions=("torch.ops.flash_attn_3.fwd", "torch.ops.flash_attn_3.bwd"),
    extras=({"num_splits": 1}, {}),
    causal_keyword="is_causal",
)

FLASH_4 = FlashPackage(
    name="flash4",
    generations=(9, 10, 11),
    distribution="flash-attn-4",
    module="flash_attn.cute.interface",
    functions=("_flash_attn_fwd", "_flash_attn_bwd"),
    extras=({"return_lse": True}, {}),
    lse_keyword="lse",
    no_limit=None,
)
