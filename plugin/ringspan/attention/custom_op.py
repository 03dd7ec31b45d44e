"""Running attention inside a `torch.compile` graph as one operator that the compiler does not look into.

A graph break would do for a plain layer, but makes a checkpointed one fall back to eager. The operator takes what
runs it as a ticket, and the layer's number as a tensor, so that a new batch or layer triggers no recompile.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from ringspan.attention.latent import value_dim
from ringspan.attention.operands import Operands
from ringspan.attention.tickets import redeem
from ringspan.kernels.base import Scoring, at_least_fp32


class Attention(Protocol):
    """What a ticket for the operator holds."""

    def forward(self, layer: int, operands: Operands, scoring: Scoring) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, layer: int, grad: Tensor, operands: Operands, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Operands: ...


def attention_op(attention: Tensor, layer: Tensor, scoring: Scoring, operands: Operands) -> Tensor:
    """The output, which is shaped like q and as wide as v. `attention` is a ticket, and `scoring` has no dropout."""
    out, _lse = _forward(attention, layer, float(scoring.scale), float(scoring.softcap or 0), *operands)
    return out


# Inductor's cache on disk knows an operator by its name. Rename both whenever their arguments or results change.
_ARGUMENTS = (
    "Tensor attention, Tensor layer, float scale, float softcap, "
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? expansion"
)


@torch.library.custom_op("ringspan::ring_forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _forward(attention: Tensor, layer: Tensor, scale: float, softcap: float, *operands: Any) -> tuple[Tensor, Tensor]:
    out, lse = redeem(attention).forward(int(layer), Operands(*operands), Scoring(scale, softcap or None))
    return out.contiguous(), lse.mT.contiguous()  # the compiler relies on the strides that `_forward_shapes` gives


@_forward.register_fake
def _forward_shapes(attention: Tensor, layer: Tensor, scale: float, softcap: float, *operands: Any) -> tuple[Any, Any]:
    q, _, v, _, expansion = Operands(*operands)
    batch, tokens, heads, _ = q.shape
    out = q.new_empty(batch, tokens, heads, value_dim(q, v, expansion))
    return out, q.new_empty(batch, heads, tokens, dtype=at_least_fp32(q.dtype))


@torch.library.custom_op(
    "ringspan::ring_backward", mutates_args=(), schema=f"(Tensor[] results, {_ARGUMENTS}) -> Tensor[]"
)
def _backward(
    results: list[Tensor], attention: Tensor, layer: Tensor, scale: float, softcap: float, *operands: Any
) -> list[Tensor]:
    """`results` are the output's gradient, the output and the log-sum-exp. An absent operand gets no gradient."""
    (grad, out, lse), scoring = results, Scoring(scale, softcap or None)
    grads = redeem(attention).backward(int(layer), grad, Operands(*operands), out, lse.mT, scoring)
    return [x.contiguous() for x in grads if x is not None]


@_backward.register_fake
def _backward_shapes(
    results: list[Tensor], attention: Tensor, layer: Tensor, scale: float, softcap: float, *operands: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    attention, layer, ctx.scale, ctx.softcap, *operands = inputs
    ctx.save_for_backward(attention, layer, *output, *operands)


def _differentiate(ctx: Any, grad: Tensor, _grad_of_lse: Tensor) -> tuple[Tensor | None, ...]:
    attention, layer, out, lse, *operands = ctx.saved_tensors
    grads = iter(_backward([grad, out, lse], attention, layer, ctx.scale, ctx.softcap, *operands))
    return None, None, None, None, *(None if x is None else next(grads) for x in operands)


_forward.register_autograd(_differentiate, setup_context=_save)
