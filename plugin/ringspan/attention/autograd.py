"""The executor as one node of the autograd graph."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan.attention.cache import AttentionCache
from ringspan.attention.executor import Executor
from ringspan.attention.shifts import forward_with_shifts, shifted
from ringspan.attention.tickets import redeem, ticket_for
from ringspan.comm.host_memory import Offloader, Parked
from ringspan.kernels.base import at_least_fp32


class RingFunction(torch.autograd.Function):
    """It saves only this rank's own tensors. The backward fetches the other ranks' K/V again.

    With an `offloader`, a checkpoint's recompute parks them on the host, where they wait out the MLP's backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        expansion: Tensor | None,
        executor: Executor,
        cache: AttentionCache | None,
        offloader: Offloader | None,
        *captured: Tensor,
    ) -> Tensor:
        """`captured` are the tensors of any mods. They are saved so that autograd notices an edit."""
        run_ring = partial(forward_with_shifts, executor, q, k, v, sinks, expansion)
        out, lse, *shifts = cache.recall_or(run_ring) if cache else run_ring()
        ctx.executor, ctx.has_ticket, saved = _selecting(executor, None), offloader is not None, [q, k, v, out]
        if offloader:
            # A ticket both times, because a checkpoint insists that its recompute saves what the forward did.
            saved = [ticket_for([offloader.park_now(x) if offloader.is_finished else x.detach() for x in saved])]
        ctx.save_for_backward(
            lse, sinks, expansion, executor.scoring.selected, shifts[0] if shifts else None, *captured, *saved
        )
        ctx.captured = len(captured)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lse, sinks, expansion, selected, shifts, *saved = ctx.saved_tensors
        captured, saved = saved[: ctx.captured], saved[ctx.captured :]
        if ctx.has_ticket:
            saved = [x.fetch() if isinstance(x, Parked) else x for x in redeem(saved[0])]
        q, k, v, out = saved
        totals = [
            torch.zeros_like(x, dtype=at_least_fp32(x.dtype)) if is_wanted else None
            for x, is_wanted in zip(captured, ctx.needs_input_grad[8:], strict=True)
        ]
        executor = _adding_to(shifted(_selecting(ctx.executor, selected), shifts), totals)
        dq, dk, dv, *more = executor.backward(grad, q, k, v, out, lse, expansion)
        dsinks = sink_gradient(grad, out, lse, sinks) if ctx.needs_input_grad[3] else None
        return dq, dk, dv, dsinks, more[0] if more else None, None, None, None, *totals


def _selecting(executor: Executor, selected: Tensor | None) -> Executor:
    """The selected keys are saved as a tensor, and not with the executor, so that a checkpoint can drop them."""
    if selected is executor.scoring.selected:
        return executor
    return replace(executor, scoring=replace(executor.scoring, selected=selected))


def _adding_to(executor: Executor, totals: list[Tensor | None]) -> Executor:
    """With totals for the gradients of a score_mod's tensors."""
    mods = executor.scoring.mods
    if mods is None or mods.score is None:
        return executor
    mods = replace(mods, gradients=tuple(totals[: len(mods.score.tensors)]))
    return replace(executor, scoring=replace(executor.scoring, mods=mods))


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """[heads]. A sink's only effect is to shrink the output by its share of the softmax."""
    share = (sinks - lse).exp()  # [batch, tokens, heads]
    grad_along_output = (grad.to(lse.dtype) * out).sum(-1)
    return -(share * grad_along_output).sum((0, 1)).to(sinks.dtype)
