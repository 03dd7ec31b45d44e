"""The one ring loop: it runs a timetable, forward and backward.

Every transfer is posted before the work that hides it. With three rounds, and time running to the right:

    forward    compute   | local       | block 1 | block 2 | block 3 |
               fetch     | block 1, then block 2 | block 3 |

    backward   compute   | local first | block 1 | block 2 | block 3 | local last |
               fetch     | block 1, then block 2 | block 3 |
               give back                         | dK,dV 1 | dK,dV 2 | dK,dV 3    |

Tensors are token-major: q and out are [batch, tokens, heads, dim], and lse, the log-sum-exp of
each query's scores, is [batch, tokens, heads].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch import Tensor

from ringspan.attention.latent import Unpacker
from ringspan.attention.selection import selected_among
from ringspan.attention.totals import OutputTotal, Total
from ringspan.attention.transfers import Pair, Traffic
from ringspan.comm.timeline import named
from ringspan.comm.transport import Transport
from ringspan.kernels.base import MOST_VALUES, Call, Kernel, Scoring, Share, no_autocast, no_keys_lse, round_up, select
from ringspan.schedule.pacing import Timetable
from ringspan.schedule.tiles import Tiles


@dataclass(frozen=True)
class Executor:
    timetable: Timetable
    transport: Transport
    kernel: Kernel[Any]
    scoring: Scoring
    irregular_kernel: Kernel[Any] | None = None  # for the tiles that need `scoring.mods`

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, expansion: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp over all ranks' keys. With an `expansion`, k and v are as in latent.py."""
        traffic, unpacker = Traffic(self.timetable, self.transport, k, v), Unpacker.of(q, v, expansion)
        calls, out = _Calls(self, q, unpacker.widest), OutputTotal(q, unpacker.value_dim, sinks)

        def attend(tiles: Sequence[Tiles], block: Pair) -> None:
            k, v = unpacker.keys(block, tiles)
            for kernel, call, scoring in calls.of(tiles):
                operands = select(q, call.queries), select(k, call.keys), select(v, call.keys)
                out.add(Share(call.queries, *kernel.forward(call, *operands, scoring)))

        with no_autocast(q):
            with named("forward local"):
                attend([self.timetable.local, *self.timetable.irregular], [k, v])
            for number, (this_round, block) in enumerate(traffic.blocks(), 1):
                with named(f"forward ring step {number}"):
                    attend(this_round.tiles, block)
            return out.result().contiguous().detach(), out.lse  # autograd takes no view of a kernel's result

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, expansion: Tensor | None = None
    ) -> list[Tensor]:
        """The gradients of q, k, v and any expansion, from the forward's final output and log-sum-exp."""
        traffic, unpacker = Traffic(self.timetable, self.transport, k, v), Unpacker.of(q, v, expansion)
        calls, dq, own_grads = _Calls(self, q, unpacker.widest), Total(q), [Total(k), Total(v)]
        grad = grad.contiguous()

        def differentiate(tiles: Sequence[Tiles], block: Pair, block_grads: list[Total]) -> None:
            with unpacker.differentiating(block, tiles, block_grads) as ((k, v), kv_grads):
                for kernel, call, scoring in calls.of(tiles):
                    queries, keys = call.queries, call.keys
                    grad_part, q_part, out_part, lse_part = (select(x, queries) for x in (grad, q, out, lse))
                    operands = grad_part, q_part, select(k, keys), select(v, keys), out_part, lse_part
                    shares = list(map(Share, (queries, keys, keys), kernel.backward(call, *operands, scoring)))
                    for total in dq, *kv_grads:
                        total.add(shares.pop(0))  # no name holds on to it, so a merge frees it

        first, last = [self.timetable.local_first], [self.timetable.local_last]
        if self.scoring.dropout:  # it is drawn call by call, so the backward must make the forward's calls
            first, last = [self.timetable.local], []
        with no_autocast(q):
            with named("backward local"):
                differentiate([*first, *self.timetable.irregular], [k, v], own_grads)
            for number, (this_round, block) in enumerate(traffic.blocks(), 1):
                block_grads = list(map(Total, block))
                with named(f"backward ring step {number}"):
                    differentiate(this_round.tiles, block, block_grads)
                traffic.give_back(this_round, block_grads, own_grads)
            with named("backward local"):
                differentiate(last, [k, v], own_grads)
            last_shares = traffic.arrived_gradients()
            dk, dv = (total.result(borrowed=shares) for total, shares in zip(own_grads, last_shares, strict=True))
            return [dq.result(), dk, dv, *unpacker.weight_gradients()]


class MergingExecutor(Executor):
    """For queries that every rank has. Each attends to its own keys, and an all-reduce merges the outputs.

    The backward is then the usual one, and gives this rank's share of dQ.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, expansion: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        out, own_lse = super().forward(q, k, v, sinks, expansion)
        lse = self.transport.all_gather(own_lse.mT, "to merge attention").logsumexp(0).mT
        lse = lse.clamp_(min=no_keys_lse(lse.dtype))
        return self.transport.all_reduce(out * (own_lse - lse).exp_()[..., None]).to(out.dtype), lse


class _Calls:
    """The kernel's launches in one forward or backward. The first layer works them out, and the others reuse them."""

    def __init__(self, executor: Executor, q: Tensor, value_dim: int) -> None:
        self._kernels, self._timetable = (executor.kernel, executor.irregular_kernel), executor.timetable
        self._mods, self._scoring = executor.scoring.mods, executor.scoring
        if self._mods:
            self._scoring = replace(self._scoring, mods=None)
        self._batch, self._device, self._numbers = len(q), q.device, count()
        # The backward may get q with other strides, and under dropout it must make the forward's calls.
        stride = 0 if self._scoring.dropout else q.stride(1)
        values_per_token = len(q) * max(stride, q.shape[2] * round_up(max(q.shape[3], value_dim), 8))
        self._most_tokens = 2 ** max(0, (MOST_VALUES // values_per_token).bit_length() - 1)

    def of(self, all_tiles: Sequence[Tiles]) -> Iterator[tuple[Kernel[Any], Call, Scoring]]:
        for tiles in all_tiles:
            kernel = self._kernels[tiles.is_irregular]
            assert kernel is not None
            key = kernel.name, self._batch, self._device, self._most_tokens
            if key not in tiles.calls:
                parts = [part for part in tiles.at_most(self._most_tokens) if len(part.table)]
                maker = kernel.for_block(self._timetable.keys_before(tiles))
                tiles.calls[key] = [call for part in parts for call in maker.calls(part, self._batch, self._device)]
            for call in tiles.calls[key]:
                yield kernel, call, self._scoring_of(call, tiles)

    def _scoring_of(self, call: Call, tiles: Tiles) -> Scoring:
        scoring = self._scoring
        if scoring.dropout:  # every call has a draw of its own
            scoring = replace(scoring, seed=hash((scoring.seed, next(self._numbers))))
        if scoring.selected is not None:
            assert isinstance(call.keys, slice)
            start, stop = (self._timetable.keys_before(tiles) + edge for edge in (call.keys.start, call.keys.stop))
            scoring = replace(scoring, selected=selected_among(scoring.selected[call.queries], start, stop))
        if tiles.is_irregular:
            assert self._mods is not None
            scoring = replace(scoring, mods=self._mods.of_call(call, self._timetable.keys_before(tiles)))
        return scoring
