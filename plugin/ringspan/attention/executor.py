"""The one ring loop: it runs a plan, forward and backward.

Every transfer is posted before the work that hides it. At cp = 4, with time running to the right:

    forward    compute   | local      | block 1 | block 2 | block 3 |
               fetch     | block 1    | block 2 | block 3 |

    backward   compute   | half local | block 1 | block 2 | block 3 | half local |
               fetch     | block 1    | block 2 | block 3 |
               give back                        | dK,dV 1 | dK,dV 2 | dK,dV 3    |

Tensors are token-major: q and out are [batch, tokens, heads, dim], and lse, the log-sum-exp of
each query's scores, is [batch, tokens, heads].
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan.attention.cache import AttentionCache
from ringspan.attention.transfers import ALL_HEADS, BlockFetcher, Heads, InFlight
from ringspan.comm.transport import Transport
from ringspan.kernels.base import Call, Kernel, Scoring, at_least_fp32
from ringspan.kernels.merge import merge
from ringspan.schedule.plan import Plan, RingStep
from ringspan.schedule.ranges import Ranges, Selection
from ringspan.schedule.tiles import Tiles


@dataclass(frozen=True)
class Executor:
    plan: Plan
    transport: Transport
    kernel: Kernel[Any]
    scoring: Scoring

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cache: AttentionCache | None) -> Tensor:
        """Attention's output, as one node of the autograd graph."""
        return _RingFunction.apply(q, k, v, sinks, self, cache)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp over all ranks' keys."""
        blocks = BlockFetcher(self.plan, self.transport, k, v, self._head_halves(q, k))
        result = _RunningOutput(self, q, v.shape[-1], sinks)
        result.add(self.plan.local, ALL_HEADS, k, v)
        for step, heads, block in blocks:
            result.add(step.tiles, heads, *_split_block(block, k))
        return result.out.to(q.dtype), result.lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """dQ, dK and dV of this rank's tokens, from the forward's final output and log-sum-exp."""
        halves = self._head_halves(q, k)
        blocks = BlockFetcher(self.plan, self.transport, k, v, halves)
        sums = _RunningGradients(self, grad, q, k, v, out, lse)

        # Local work at both ends hides the first K/V on their way in and the last gradients going home.
        sums.add_local(halves[:1])
        for step, heads, block in blocks:
            dblock = torch.zeros_like(block, dtype=sums.dq.dtype)
            sums.add(step.tiles, heads, *_split_block(block, k), dblock)
            sums.receive(relay_into=dblock)
            # A running sum must stay wide. A single share is no more exact than its kernel anyway.
            message = dblock if self.plan.relayed else dblock.to(k.dtype)
            sums.give_back(step, heads, message)
        sums.add_local(halves[1:])
        sums.receive(relay_into=sums.dkv)

        dk, dv = _split_block(sums.dkv, k)
        return sums.dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)

    def calls(self, tiles: Tiles, q: Tensor) -> Iterator[tuple[Call, Scoring]]:
        """The kernel's launches for `tiles`. The first layer works them out, and the others reuse them."""
        key = self.kernel.name, len(q), q.device
        if key not in tiles.calls:
            tiles.calls[key] = list(self.kernel.calls(tiles, len(q), q.device))
        for number, call in enumerate(tiles.calls[key]):
            if self.scoring.dropout:  # every call has a draw of its own
                yield call, replace(self.scoring, seed=hash((self.scoring.seed, tiles.owner, number)))
            else:
                yield call, self.scoring

    def _head_halves(self, q: Tensor, k: Tensor) -> list[Heads]:
        """The work in two halves, where it can be split. Splitting by heads, unlike by keys, adds no merging."""
        q_heads, kv_heads = q.shape[2], k.shape[2]
        # Dropout is drawn call by call, so its forward and backward must make the same calls.
        if not self.plan.steps or self.scoring.dropout or q_heads == 1:
            return [ALL_HEADS]
        if kv_heads == 1:  # both halves read it
            return [Heads(slice(q_heads // 2), slice(None)), Heads(slice(q_heads // 2, None), slice(None))]
        kv_cut = kv_heads // 2
        q_cut = kv_cut * (q_heads // kv_heads)
        return [Heads(slice(q_cut), slice(kv_cut)), Heads(slice(q_cut, None), slice(kv_cut, None))]


class _RunningOutput:
    """The forward's state: attention over the keys so far, in fp32 or wider."""

    def __init__(self, executor: Executor, q: Tensor, value_dim: int, sinks: Tensor | None) -> None:
        self._executor, self._q = executor, q
        self.out = q.new_zeros(*q.shape[:3], value_dim, dtype=at_least_fp32(q.dtype))
        self.lse = self.out.new_full(q.shape[:3], -torch.inf)
        if sinks is not None:  # a sink is a key whose value is zero
            self.lse[:] = sinks

    def add(self, tiles: Tiles, heads: Heads, k: Tensor, v: Tensor) -> None:
        """Attend to one block, whose k and v have only the K/V heads of `heads`."""
        q, out, lse = self._q[:, :, heads.q], self.out[:, :, heads.q], self.lse[:, :, heads.q]
        for call, scoring in self._executor.calls(tiles, q):
            operands = q[:, call.queries], k[:, call.keys], v[:, call.keys]
            call_out, call_lse = self._executor.kernel.forward(call, *operands, scoring)
            merge(out, lse, call.queries, call_out, call_lse)


class _Returning(NamedTuple):
    """Gradients of K/V that another rank is sending here."""

    transfer: InFlight
    own_keys: Ranges | None  # whose gradients they are; None if they are only passing through
    heads: Heads


class _RunningGradients:
    """The backward's state: the sums so far, in fp32 or wider, and at most one message of gradients in flight."""

    def __init__(
        self, executor: Executor, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> None:
        self._executor = executor
        self._grad, self._q, self._k, self._v, self._out, self._lse = grad, q, k, v, out, lse
        self.dq = torch.zeros_like(q, dtype=at_least_fp32(q.dtype))
        self.dkv = self.dq.new_zeros(*k.shape[:3], k.shape[-1] + v.shape[-1])  # side by side, like a block
        self._returning: _Returning | None = None

    def add(self, tiles: Tiles, heads: Heads, k: Tensor, v: Tensor, dblock: Tensor) -> None:
        """Add one block's share to dQ, and this rank's share of that block's dK and dV to `dblock`."""
        grad, q, out, lse, dq = (x[:, :, heads.q] for x in (self._grad, self._q, self._out, self._lse, self.dq))
        dk, dv = _split_block(dblock, k)
        for call, scoring in self._executor.calls(tiles, q):
            queries, keys = call.queries, call.keys
            operands = grad[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], lse[:, queries]
            call_dq, call_dk, call_dv = self._executor.kernel.backward(call, *operands, scoring)
            _add(dq, queries, call_dq)
            _add(dk, keys, call_dk)
            _add(dv, keys, call_dv)

    def add_local(self, parts: list[Heads]) -> None:
        """The same for some heads of this rank's own keys."""
        for heads in parts:
            k, v, dkv = (x[:, :, heads.kv] for x in (self._k, self._v, self.dkv))
            self.add(self._executor.plan.local, heads, k, v, dkv)

    def give_back(self, step: RingStep, heads: Heads, dblock: Tensor) -> None:
        """Send a block's gradient towards its owner. Another rank does the same for this one."""
        transfer = InFlight(self._executor.transport, step.give_back, dblock)
        self._returning = _Returning(transfer, step.give_back.own_keys, heads)

    def receive(self, relay_into: Tensor) -> None:
        """Add the gradients in flight, if any, to this rank's own, or in a relay to the block that they follow."""
        if self._returning is None:
            return
        transfer, own_keys, heads = self._returning
        self._returning = None
        if own_keys is None:
            relay_into.add_(transfer.wait())
        else:
            _add(self.dkv[:, :, heads.kv], own_keys.on(self.dkv.device), transfer.wait())


class _RingFunction(torch.autograd.Function):
    """It saves only this rank's own tensors. The backward fetches the other ranks' K/V again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        executor: Executor,
        cache: AttentionCache | None,
    ) -> Tensor:
        run_ring = partial(executor.forward, q, k, v, sinks)
        with _no_autocast(q):
            out, lse = cache.recall_or(run_ring, q.device) if cache else run_ring()
        ctx.executor = executor
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        sinks_need_grad = ctx.needs_input_grad[3]
        with _no_autocast(q):
            dq, dk, dv = ctx.executor.backward(grad.contiguous(), q, k, v, out, lse)
            dsinks = sink_gradient(grad, out, lse, sinks) if sinks_need_grad else None
        return dq, dk, dv, dsinks, None, None


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """[heads]. A sink's only effect is to shrink the output by its share of the softmax."""
    share = (sinks - lse).exp()  # [batch, tokens, heads]
    grad_along_output = (grad.to(lse.dtype) * out).sum(-1)
    return -(share * grad_along_output).sum((0, 1)).to(sinks.dtype)


def _split_block(block: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a block's K and V, or of their gradients. V may have another dim than `k`."""
    return block[..., : k.shape[-1]], block[..., k.shape[-1] :]


def _add(total: Tensor, tokens: Selection, share: Tensor) -> None:
    if isinstance(tokens, slice):
        total[:, tokens].add_(share)
    else:  # tokens may repeat: windowed tiles share keys
        total.index_add_(1, tokens, share.to(total.dtype))


def _no_autocast(like: Tensor) -> torch.autocast:
    """Autocast would narrow the products that a kernel computes in fp32."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
