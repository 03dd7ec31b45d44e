"""The FlashAttention 2, 3 and 4 packages. They differ in little but names, so one adapter serves them.

Their public functions hide the backward, and the ring has to give it the final output and log-sum-exp.
`flash3.py` adds what only FlashAttention 3 has.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring
from ringspan.kernels.varlen import CAUSAL, NO_LIMIT, VarlenCall, VarlenKernel


@dataclass(eq=False, kw_only=True)
class FlashPackage(VarlenKernel):
    name: str
    generations: Container[int]
    distribution: str  # its name for pip
    module: str
    forward_name: str  # a function of `library()`
    backward_name: str
    forward_extras: dict[str, Any]  # the keywords that only this package needs
    backward_extras: dict[str, Any]
    causal_keyword: str = "causal"
    lse_keyword: str = "softmax_lse"
    no_limit: int | None = NO_LIMIT  # for a side of the window

    @cached_property
    def installed(self) -> bool:
        """Whether the package is installed. Importing it is slow, and the self-check reports a broken build."""
        return any(metadata.distributions(name=self.distribution))

    def is_available(self) -> bool:
        return self.installed

    def library(self) -> Any:
        """What holds the forward and the backward."""
        return import_module(self.module)

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return self.is_available() and not q.is_meta and super().supports(q, v, scoring)

    def flat_forward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        forward = getattr(self.library(), self.forward_name)
        return forward(*operands, **self._arguments(call, scoring), **self.forward_extras)

    def flat_backward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        backward = getattr(self.library(), self.backward_name)
        grad, q, k, v, out, lse = operands
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        backward(
            **{"dout": grad, "q": q, "k": k, "v": v, "out": out, self.lse_keyword: lse, "dq": dq, "dk": dk, "dv": dv},
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._arguments(call, scoring),
            **self.backward_extras,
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
    forward_name="_flash_attn_varlen_forward",
    backward_name="_flash_attn_varlen_backward",
    forward_extras={"dropout_p": 0.0},
    backward_extras={"dropout_p": 0.0, "alibi_slopes": None},
)

FLASH_4 = FlashPackage(
    name="flash4",
    generations=(9, 10, 11),
    distribution="flash-attn-4",
    module="flash_attn.cute.interface",
    forward_name="_flash_attn_fwd",
    backward_name="_flash_attn_bwd",
    forward_extras={"return_lse": True},
    backward_extras={},
    lse_keyword="lse",
    no_limit=None,
)
