"""Passing a recurrence's state from segment to segment, with no rank waiting for the one before it.

    1  each rank runs its segments from a state of zero, and sums each one up (rules.py)
    2  the ranks trade segments for heads, so that each has all summaries of its share of the heads
    3  it works out every segment's initial state (chain.py), and trades those back
    4  each rank adds to its outputs what the initial states contribute

So a rank sends a few states for each of its segments, whatever their length and the size of the ring. Autograd runs
the same steps in reverse. A span that is whole on one rank takes no part.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.collectives import HeadExchange
from ringspan.comm.transport import Transport
from ringspan.kernels.base import at_least_fp32
from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.features.recurrent.chain import Chain
from ringspan_patches.features.recurrent.rules import Rule
from ringspan_patches.features.recurrent.segments import Segments
from ringspan_patches.features.recurrent.spans import Spans, joined, split_into
from ringspan_patches.features.recurrent.trade import from_all_heads


class Relay:
    """`lengths` are those of this rank's segments, and then of any spare token.

    With `final_states`, as a generation needs them, whole spans are summed up too.
    """

    def __init__(
        self, segments: Segments, lengths: Tensor, final_states: bool, transport: Transport, device: torch.device
    ) -> None:
        relayed = segments.are_linked | final_states
        self.count = int(relayed.sum())
        owners = segments.owners[relayed]
        held = ((owners == rank).nonzero()[:, 0] for rank in range(transport.size))
        self._exchange = HeadExchange.among(transport, [Ranges(each, torch.ones_like(each)) for each in held], device)

        # The relayed segments are numbered from 1. Number 0 is the empty state, which comes before every span.
        numbers = pad(relayed.cumsum(0), (1, 0))
        parents = pad(numbers[segments.parents[relayed] + 1], (1, 0))
        self._parents = to_device(parents[1:], device)
        self._chain = Chain(parents)
        ends = numbers[segments.holding(segments.last_tokens) + 1]
        self._ends = to_device(ends, device) if final_states else None

        self._has_parent = (parents[1:][owners == transport.rank] > 0).tolist()  # for this rank's relayed segments

        mine = relayed[segments.owners == transport.rank]
        mine = pad(mine, (0, len(lengths) - len(mine)))
        self._relayed, self._whole = Spans(lengths[mine].tolist(), device), Spans(lengths[~mine].tolist(), device)
        # A rank with both kinds puts its relayed segments first, so that a kernel gets each kind in one call.
        self._by_kind: tuple[Tensor, Tensor] | None = None  # that order, and its inverse
        if mine.any() and not mine.all():
            by_kind = (~mine).argsort(stable=True)
            order = Ranges((lengths.cumsum(0) - lengths)[by_kind], lengths[by_kind]).expanded(device)
            self._by_kind = order, order.argsort()

    def __call__(
        self, rule: Rule, streams: Sequence[Tensor], weights: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs of this rank's tokens, and with `final_states` those of all spans: [spans, heads, ...]."""
        if self._by_kind is None:
            relayed = whole = streams
        else:
            sizes = [self._relayed.tokens, self._whole.tokens]
            in_order = (_Reordered.apply(x, *self._by_kind) for x in streams)
            relayed, whole = zip(*(x.split(sizes, dim=1) for x in in_order), strict=True)

        packs = self._whole.packs(whole, rule.takes_boundaries(streams))
        outputs = [rule.run(pack, *part, *weights)[0] for pack, part in split_into(packs, whole)]
        if not self.count:
            return joined(outputs), None

        heads, rows, columns, width = rule.summary_shape(*streams)
        if self._relayed.tokens:
            summaries, drafts = rule.summarise(self._relayed, *relayed, *weights)
        else:
            summaries, drafts = streams[0].new_zeros(0, heads, rows, columns + width), ()
        summaries = _Tied.apply(summaries.to(at_least_fp32(streams[0].dtype)), *streams, *weights)
        initial_states, final_states = self._pass_on(summaries, columns)

        parts = split_into(self._relayed.one_by_one(), drafts)
        finished = [
            rule.finish(state, *part) if has_parent else part[0]
            for state, has_parent, (_, part) in zip(initial_states, self._has_parent, parts, strict=True)
        ]
        out = joined(finished + outputs)
        out = out.contiguous() if self._by_kind is None else _Reordered.apply(out, *reversed(self._by_kind))
        return out if any(self._has_parent) else _Tied.apply(out, initial_states), final_states

    def _pass_on(self, summaries: Tensor, columns: int) -> tuple[Tensor, Tensor | None]:
        """From the summaries of this rank's segments to their initial states."""
        heads, everyones = summaries.shape[1], self._exchange.to_heads(summaries[None]).squeeze(0)
        states = self._chain(everyones, columns)
        initial = self._exchange.to_tokens(states.index_select(0, self._parents)[None], heads).squeeze(0)
        if self._ends is None:
            return initial, None
        return initial, from_all_heads(states[self._ends], heads, self._exchange.transport)


class _Reordered(torch.autograd.Function):
    """The tokens in another `order`. The backward of `index_select` would add them into zeros, in case one repeats."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(1, ctx.inverse), None, None


class _Tied(torch.autograd.Function):
    """`x` unchanged, but for autograd it depends on the others too.

    Every rank must take part in the backward of an exchange, even one that has no segment in it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor | None) -> Tensor:
        ctx.others = len(others)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.others
