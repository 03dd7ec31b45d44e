"""Posting a timetable's transfers early, so that they travel while the kernels run.

One batch of messages goes out before each round. It fetches the next round's block, and in the backward gives the
last round's gradients back. K and V are [batch, keys, K/V heads, dim], but in memory the keys come first. So
consecutive keys are one stretch: they leave without a copy, and two blocks can arrive side by side.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan.attention.totals import Total
from ringspan.comm.transport import Transport, Wait
from ringspan.kernels.base import Share, at_least_fp32, select
from ringspan.schedule.pacing import Round, Timetable
from ringspan.schedule.ranges import Ranges, Selection

Pair = list[Tensor]  # K and V, or their gradients


class _Returning(NamedTuple):
    """Gradients of K/V that another rank is sending here."""

    keys: Selection
    grads: Pair


class _Pool:
    """A fixed set of buffers for all rounds. Fresh ones would pile up, because NCCL releases each one late."""

    def __init__(self, like: Pair) -> None:
        self._like = like
        self._buffers: dict[object, Pair] = {}

    def get(self, name: object, capacity: int, keys: int, dtype: torch.dtype | None = None) -> Pair:
        if name not in self._buffers:
            self._buffers[name] = [_new_buffer(x, capacity, dtype) for x in self._like]
        return [select(x, slice(0, keys)) for x in self._buffers[name]]


class Traffic:
    """All messages of one forward or backward. The first leave when it is made, so make it before the local work.

    blocks       wait for this round's block, and post the next batch: a fetch, and whatever `give_back` has put in
    (the caller computes the round)
    give_back    wait for that batch, add up the gradients that it brought, and put this round's into the next
    """

    def __init__(self, timetable: Timetable, transport: Transport, k: Tensor, v: Tensor) -> None:
        self._timetable, self._transport = timetable, transport
        self._own = [k, v]
        if timetable.most_sent:
            self._own = [x if _as_message(x).is_contiguous() else _new_buffer(x, x.shape[1]).copy_(x) for x in (k, v)]
        self._pool = _Pool(self._own)
        # A relay's running sum must stay wide. A single share is no more exact than its kernel anyway.
        self._gradient_dtype = at_least_fp32(k.dtype) if timetable.relayed else k.dtype
        self._blocks: list[Pair] = []  # by round; each is overwritten two rounds later
        self._sends: list[tuple[int, Tensor]] = []  # the next batch
        self._receives: list[tuple[int, Tensor]] = []
        self._posted: deque[Wait] = deque()
        self._returning: list[_Returning] = []
        self._post(fetch=0)
        if not timetable.relayed:  # the link need not rest, because the second block does not depend on the first
            self._post(fetch=1)

    def blocks(self) -> Iterator[tuple[Round, Pair]]:
        """Each round with its block, and the next block already on its way."""
        for number, this_round in enumerate(self._timetable.rounds):
            next_is_posted = len(self._blocks) > number + 1
            self._wait(but_for=1 if next_is_posted else 0)
            if not next_is_posted:
                self._post(fetch=number + 1)
            yield this_round, self._blocks[number]
        self._post(fetch=None)

    def give_back(self, this_round: Round, block_grads: list[Total], own_grads: list[Total]) -> None:
        """Put a round's dK and dV into the next batch, and add up those that the last batch has brought."""
        arrived = self.arrived_gradients()
        if self._timetable.relayed:  # there, gradients follow their block round the ring
            self._add_leaving(this_round, block_grads, arrived)
        else:
            for total, shares in zip(own_grads, arrived, strict=True):
                if shares:
                    total.add_now(shares)
            self._add_leaving(this_round, block_grads, [[], []])
        self._add_arriving(this_round)

    def arrived_gradients(self) -> list[list[Share]]:
        """Wait for all that is posted. The shares of dK and of dV that it brought last until the next batch leaves."""
        self._wait(but_for=0)
        returning, self._returning = self._returning, []
        return [[Share(keys, grads[side]) for keys, grads in returning] for side in (0, 1)]

    def _post(self, fetch: int | None) -> None:
        """Send the next batch off, with the transfers that fetch this round's block, if there is such a round."""
        if fetch is not None and fetch < len(self._timetable.rounds):
            self._add_fetches(fetch)
        if self._sends or self._receives or fetch is not None:
            self._posted.append(self._transport.exchange(self._sends, self._receives))
        self._sends, self._receives = [], []

    def _wait(self, but_for: int) -> None:
        """For all batches but the last few."""
        while len(self._posted) > but_for:
            self._posted.popleft()()

    def _add_fetches(self, number: int) -> None:
        """Each receive is paired with a send: of this rank's own K/V, or in a relay of the block in hand."""
        fetches = self._timetable.rounds[number].fetches
        sizes = [fetch.incoming for fetch in fetches]
        block = self._pool.get(("block", number % 2), self._timetable.largest_block, sum(sizes))
        for place, (fetch, part) in enumerate(zip(fetches, _split(block, sizes), strict=True)):
            own_keys = fetch.own_keys
            message = self._blocks[number - 1] if own_keys is None else self._select(own_keys, (number % 2, place))
            self._sends += [(fetch.target, _as_message(x)) for x in message]
            self._receives += [(fetch.source, _as_message(x)) for x in part]
        self._blocks.append(block)

    def _select(self, own_keys: Ranges, slot: object) -> Pair:
        keys = own_keys.on(self._own[0].device)
        if isinstance(keys, slice):
            return [select(x, keys) for x in self._own]
        buffers = self._pool.get(("scattered keys", slot), self._timetable.most_sent, len(keys))
        return [torch.index_select(x, 1, keys, out=into) for x, into in zip(self._own, buffers, strict=True)]

    def _add_leaving(self, this_round: Round, block_grads: list[Total], more_shares: list[list[Share]]) -> None:
        if not this_round.block_size:
            return
        capacity = self._timetable.largest_block
        message = self._pool.get("leaving gradients", capacity, this_round.block_size, self._gradient_dtype)
        for total, into, shares in zip(block_grads, message, more_shares, strict=True):
            total.result(into, shares)
        parts = _split(message, [fetch.incoming for fetch in this_round.fetches])
        for transfer, part in zip(this_round.give_backs, parts, strict=True):
            self._sends += [(transfer.target, _as_message(x)) for x in part]

    def _add_arriving(self, this_round: Round) -> None:
        transfers = [transfer for transfer in this_round.give_backs if transfer.incoming]
        if not transfers:
            return
        sizes = [transfer.incoming for transfer in transfers]
        buffer = self._pool.get("arriving gradients", self._timetable.most_sent, sum(sizes), self._gradient_dtype)
        for transfer, part in zip(transfers, _split(buffer, sizes), strict=True):
            keys = slice(0, transfer.incoming) if transfer.own_keys is None else transfer.own_keys.on(part[0].device)
            self._receives += [(transfer.source, _as_message(x)) for x in part]
            self._returning.append(_Returning(keys, part))


def _new_buffer(like: Tensor, keys: int, dtype: torch.dtype | None = None) -> Tensor:
    batch, _, heads, dim = like.shape
    return like.new_empty_strided((batch, keys, heads, dim), (heads * dim, batch * heads * dim, dim, 1), dtype=dtype)


def _as_message(x: Tensor) -> Tensor:
    """Its axes in the order of memory, because a message must be contiguous. A model's batch of one already is."""
    return x if len(x) == 1 else x.transpose(0, 1)


def _split(pair: Pair, sizes: list[int]) -> Iterable[Pair]:
    return [pair] if len(sizes) == 1 else map(list, zip(*(x.split(sizes, dim=1) for x in pair), strict=True))
