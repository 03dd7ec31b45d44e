"""Posting a timetable's transfers early, so that they travel while the kernels run.

One batch of messages goes out before each round. It fetches the next round's block, and in the backward gives the
last round's gradients back. On the wire, K and V are [keys, batch, K/V heads, dim], so that consecutive keys are
one stretch of memory: they leave without a copy, and two blocks can arrive side by side.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan.attention.totals import Total
from ringspan.comm.transport import Transport, Wait
from ringspan.kernels.base import Share, at_least_fp32
from ringspan.schedule.pacing import Round, Timetable

Pair = list[Tensor]  # K and V, or their gradients


class _Returning(NamedTuple):
    """Gradients of K/V that another rank is sending here."""

    keys: slice | Tensor
    grads: Pair


class _Pool:
    """A fixed set of buffers for all rounds. Fresh ones would pile up, because NCCL releases each one late."""

    def __init__(self, like: Pair) -> None:
        self._like = like
        self._buffers: dict[object, Pair] = {}

    def get(self, name: object, capacity: int, keys: int, dtype: torch.dtype | None = None) -> Pair:
        if name not in self._buffers:
            self._buffers[name] = [x.new_empty(capacity, *x.shape[1:], dtype=dtype) for x in self._like]
        return [x[:keys] for x in self._buffers[name]]


class Traffic:
    """All messages of one forward or backward. The first leave when it is made, so make it before the local work."""

    def __init__(self, timetable: Timetable, transport: Transport, k: Tensor, v: Tensor) -> None:
        self._timetable, self._transport = timetable, transport
        self._own = [x.transpose(0, 1) for x in (k, v)]
        if timetable.most_sent:
            self._own = [x.contiguous() for x in self._own]
        self._pool = _Pool(self._own)
        self._blocks: list[Pair] = []  # by round; each is overwritten two rounds later
        self._sends: list[tuple[int, Tensor]] = []  # the next batch
        self._receives: list[tuple[int, Tensor]] = []
        self._posted: deque[Wait] = deque()
        self._returning: list[_Returning] = []
        self._post(fetch=0)
        if not timetable.relayed:  # the link need not rest, because the second block does not depend on the first
            self._post(fetch=1)

    def blocks(self) -> Iterator[tuple[Round, Pair]]:
        """Each round with its block [batch, keys, K/V heads, dim], and the next block already on its way."""
        for number, this_round in enumerate(self._timetable.rounds):
            next_is_posted = len(self._blocks) > number + 1
            self._wait(leaving=1 if next_is_posted else 0)
            if not next_is_posted:
                self._post(fetch=number + 1)
            yield this_round, _batch_first(self._blocks[number])
        self._post(fetch=None)

    def give_back(self, this_round: Round, block_grads: list[Total], own_grads: list[Total]) -> None:
        """Put a round's dK and dV into the next batch, and add up those that the last batch has brought."""
        relayed, timetable = self._timetable.relayed, self._timetable
        arrived = self.arrived_gradients()
        if not relayed and any(arrived):
            for total, shares in zip(own_grads, arrived, strict=True):
                total.add_now(shares)
        # A running sum must stay wide. A single share is no more exact than its kernel anyway.
        dtype = at_least_fp32(self._own[0].dtype) if relayed else None
        if size := this_round.block_size:
            message = self._pool.get("leaving gradients", timetable.largest_block, size, dtype)
            for total, into, shares in zip(block_grads, _batch_first(message), arrived, strict=True):
                total.result(into, shares if relayed else [])  # in a relay, gradients follow their block
            parts = _split(message, [fetch.incoming for fetch in this_round.fetches])
            for transfer, part in zip(this_round.give_backs, parts, strict=True):
                self._sends += [(transfer.target, x) for x in part]

        if sum(sizes := [transfer.incoming for transfer in this_round.give_backs]):
            buffer = self._pool.get("arriving gradients", timetable.most_sent, sum(sizes), dtype)
            for transfer, part in zip(this_round.give_backs, _split(buffer, sizes), strict=True):
                keys = (
                    slice(0, transfer.incoming) if transfer.own_keys is None else transfer.own_keys.on(part[0].device)
                )
                self._receives += [(transfer.source, x) for x in part]
                self._returning += [_Returning(keys, _batch_first(part))] if transfer.incoming else []

    def arrived_gradients(self) -> list[list[Share]]:
        """Wait for all that is posted. The shares of dK and of dV that it brought last until the next batch leaves."""
        self._wait(leaving=0)
        returning, self._returning = self._returning, []
        return [[Share(keys, grads[side]) for keys, grads in returning] for side in (0, 1)]

    def _post(self, fetch: int | None) -> None:
        """Send the next batch off, with the transfers that fetch this round's block, if there is such a round."""
        if fetch is not None and fetch < len(self._timetable.rounds):
            self._add_fetches(fetch)
        if self._sends or self._receives or fetch is not None:
            self._posted.append(self._transport.exchange(self._sends, self._receives))
        self._sends, self._receives = [], []

    def _wait(self, leaving: int) -> None:
        while len(self._posted) > leaving:
            self._posted.popleft()()

    def _add_fetches(self, number: int) -> None:
        """Each receive is paired with a send: of this rank's own K/V, or in a relay of the block in hand."""
        timetable, this_round = self._timetable, self._timetable.rounds[number]
        block = self._pool.get(("block", number % 2), timetable.largest_block, this_round.block_size)
        parts, gathered = _split(block, [fetch.incoming for fetch in this_round.fetches]), 0
        for fetch, part in zip(this_round.fetches, parts, strict=True):
            if fetch.own_keys is None:
                message = self._blocks[number - 1]
            elif isinstance(keys := fetch.own_keys.on(block[0].device), slice):
                message = [x[keys] for x in self._own]
            else:
                room = self._pool.get(("gathered keys", number % 2), timetable.most_sent, gathered + len(keys))
                message = [
                    torch.index_select(x, 0, keys, out=into[gathered:]) for x, into in zip(self._own, room, strict=True)
                ]
                gathered += len(keys)
            self._sends += [(fetch.target, x) for x in message]
            self._receives += [(fetch.source, x) for x in part]
        self._blocks.append(block)


def _batch_first(pair: Pair) -> Pair:
    return [x.transpose(0, 1) for x in pair]


def _split(pair: Pair, sizes: list[int]) -> Iterable[Pair]:
    return [pair] if len(sizes) == 1 else map(list, zip(*(x.split(sizes) for x in pair), strict=True))
