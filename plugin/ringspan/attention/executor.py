"""The one ring loop: it runs a plan, forward and backward.

Tensors are token-major: q and out [batch, tokens, heads, dim], lse [batch, tokens, heads].
A block on the wire is K and V side by side, [batch, rows, K/V heads, K dim + V dim].
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan.attention.cache import AttentionCache
from ringspan.comm.transport import Transport
from ringspan.kernels.base import Call, Kernel, Scoring
from ringspan.kernels.merge import merge
from ringspan.schedule.plan import Plan, Stage, Transfer
from ringspan.schedule.ranges import Rows, Selection
from ringspan.schedule.tiles import Tiles


class _Heads(NamedTuple):
    """Some K/V heads, and the query heads that read them."""

    q: slice
    kv: slice


_ALL_HEADS = _Heads(slice(None), slice(None))


@dataclass(frozen=True)
class Executor:
    plan: Plan
    transport: Transport
    kernel: Kernel[Any]
    scoring: Scoring

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, memo: AttentionCache | None) -> Tensor:
        return _Ring.apply(q, k, v, sinks, self, memo)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        blocks = self._fetch_blocks(k, v, self._halves(q, k))
        out = q.new_zeros(*q.shape[:3], v.shape[-1], dtype=_wide(q.dtype))
        lse = out.new_full(q.shape[:3], -torch.inf)
        if sinks is not None:  # a sink is a key whose value is zero
            lse[:] = sinks

        def compute(tiles: Tiles, heads: _Heads, keys: Tensor, values: Tensor) -> None:
            for call, scoring in self._calls(tiles, q):
                operands = q[:, call.queries, heads.q], keys[:, call.keys], values[:, call.keys]
                block_result = self.kernel.forward(call, *operands, scoring)
                merge(out[:, :, heads.q], lse[:, :, heads.q], call.queries, *block_result)

        compute(self.plan.local, _ALL_HEADS, k, v)
        for stage, heads, block in blocks:
            compute(stage.tiles, heads, *block.tensor_split([k.shape[-1]], dim=-1))
        return out.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        halves, width = self._halves(q, k), k.shape[-1]
        blocks = self._fetch_blocks(k, v, halves)
        dq = torch.zeros_like(q, dtype=_wide(q.dtype))
        dkv = dq.new_zeros(*k.shape[:3], width + v.shape[-1])

        def compute(tiles: Tiles, heads: _Heads, keys: Tensor, values: Tensor, dblock: Tensor) -> None:
            for call, scoring in self._calls(tiles, q):
                at = slice(None), call.queries, heads.q
                operands = grad[at], q[at], keys[:, call.keys], values[:, call.keys], out[at], lse[at]
                call_dq, call_dk, call_dv = self.kernel.backward(call, *operands, scoring)
                _add(dq[:, :, heads.q], call.queries, call_dq)
                _add(dblock[..., :width], call.keys, call_dk)
                _add(dblock[..., width:], call.keys, call_dv)

        def compute_local(parts: list[_Heads]) -> None:
            for heads in parts:
                compute(self.plan.local, heads, k[:, :, heads.kv], v[:, :, heads.kv], dkv[:, :, heads.kv])

        def collect(relay_into: Tensor) -> None:
            """Add the gradients in flight, if any, to this rank's own or to the block that they follow."""
            if returning:
                own, heads, arrival = returning.pop()
                if own is None:
                    relay_into.add_(arrival())
                else:
                    _add(dkv[:, :, heads.kv], own.on(q.device), arrival())

        # Local work at both ends hides the first K/V on their way in and the last gradients going home.
        returning: list[tuple[Rows | None, _Heads, Callable[[], Tensor]]] = []
        compute_local(halves[:1])
        for stage, heads, block in blocks:
            dblock = torch.zeros_like(block, dtype=dq.dtype)
            compute(stage.tiles, heads, block[..., :width], block[..., width:], dblock)
            collect(relay_into=dblock)
            # A running sum must stay wide. A single share is no more exact than its kernel anyway.
            message = dblock if self.plan.relayed else dblock.to(k.dtype)
            returning.append((stage.give_back.own, heads, self._post(stage.give_back, message)))
        compute_local(halves[1:])
        collect(relay_into=dkv)
        return dq.to(q.dtype), dkv[..., :width].to(k.dtype), dkv[..., width:].to(v.dtype)

    def _fetch_blocks(self, k: Tensor, v: Tensor, halves: list[_Heads]) -> Iterator[tuple[Stage, _Heads, Tensor]]:
        """Start the first transfer now. Then yield each block with the next one already on its way."""
        stages = self.plan.stages

        def fetch(stage: Stage, heads: _Heads, in_hand: Tensor) -> tuple[Stage, _Heads, Callable[[], Tensor]]:
            if stage.fetch.own is not None:
                rows = stage.fetch.own.on(k.device)
                in_hand = torch.cat([k[:, rows, heads.kv], v[:, rows, heads.kv]], dim=-1)
            return stage, heads, self._post(stage.fetch, in_hand)

        # Only local work hides the first block, so it comes in two pieces, and work starts on the first.
        pieces = [_ALL_HEADS] if self.plan.relayed or k.shape[2] == 1 else halves
        in_flight = deque(fetch(stage, heads, k) for stage in stages[:1] for heads in pieces)
        upcoming = deque(stages[1:])

        def arrivals() -> Iterator[tuple[Stage, _Heads, Tensor]]:
            while in_flight:
                stage, heads, arrival = in_flight.popleft()
                block = arrival()
                if upcoming and not in_flight:
                    in_flight.append(fetch(upcoming.popleft(), _ALL_HEADS, block))
                yield stage, heads, block

        return arrivals()

    def _post(self, transfer: Transfer, message: Tensor) -> Callable[[], Tensor]:
        buffer = message.new_empty(len(message), transfer.incoming, *message.shape[2:])
        wait = self.transport.exchange({transfer.target: message}, {transfer.source: buffer})

        def arrival() -> Tensor:
            wait()
            return buffer

        return arrival

    def _halves(self, q: Tensor, k: Tensor) -> list[_Heads]:
        """Splitting by heads, unlike by rows, adds no merging."""
        q_heads, kv_heads = q.shape[2], k.shape[2]
        # Dropout is drawn call by call, so its forward and backward must make the same calls.
        if not self.plan.stages or self.scoring.dropout or q_heads == 1:
            return [_ALL_HEADS]
        if kv_heads == 1:
            return [_Heads(half, slice(None)) for half in (slice(q_heads // 2), slice(q_heads // 2, None))]
        kv_cut = kv_heads // 2
        q_cut = kv_cut * (q_heads // kv_heads)
        return [_Heads(slice(q_cut), slice(kv_cut)), _Heads(slice(q_cut, None), slice(kv_cut, None))]

    def _calls(self, tiles: Tiles, q: Tensor) -> Iterator[tuple[Call, Scoring]]:
        key = self.kernel.name, len(q), q.device
        if key not in tiles.calls:
            tiles.calls[key] = list(self.kernel.calls(tiles, len(q), q.device))
        for number, call in enumerate(tiles.calls[key]):
            if self.scoring.dropout:  # every call has a draw of its own
                yield call, replace(self.scoring, seed=hash((self.scoring.seed, tiles.block, number)))
            else:
                yield call, self.scoring


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, executor: Executor, memo: AttentionCache | None
    ) -> Tensor:
        run = partial(executor.forward, q, k, v, sinks)
        with _no_autocast(q):
            out, lse = memo.recall_or(run, q.device) if memo else run()
        ctx.executor = executor
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        with _no_autocast(q):
            grads = ctx.executor.backward(grad.contiguous(), q, k, v, out, lse)
            dsinks = sink_gradient(grad, out, lse, sinks) if ctx.needs_input_grad[3] else None
        return *grads, dsinks, None, None


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink's only effect is to shrink the output by its share of the softmax."""
    return -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum((0, 1)).to(sinks.dtype)


def _add(total: Tensor, rows: Selection, share: Tensor) -> None:
    if isinstance(rows, slice):
        total[:, rows].add_(share)
    else:  # rows may repeat: windowed tiles share keys
        total.index_add_(1, rows, share.to(total.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _no_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
