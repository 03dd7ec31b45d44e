"""Posting a plan's transfers early, so that they travel while the kernels run.

A block on the wire is K and V side by side: [batch, keys, K/V heads, K dim + V dim].
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan.comm.transport import Transport
from ringspan.schedule.plan import Plan, RingStep, Transfer


class Heads(NamedTuple):
    """Some K/V heads, and the query heads that read them."""

    q: slice
    kv: slice


ALL_HEADS = Heads(slice(None), slice(None))


class InFlight:
    """A transfer that has been posted: `message` is leaving, and another one is arriving."""

    def __init__(self, transport: Transport, transfer: Transfer, message: Tensor) -> None:
        self._buffer = message.new_empty(len(message), transfer.incoming, *message.shape[2:])
        self._wait = transport.exchange({transfer.target: message}, {transfer.source: self._buffer})

    def wait(self) -> Tensor:
        """What has arrived. Call it once."""
        self._wait()
        return self._buffer


class BlockFetcher:
    """The other ranks' blocks, in the plan's order, each yielded with the next one already on its way.

    The first transfer starts when the fetcher is made, so make it before the local work.
    """

    def __init__(self, plan: Plan, transport: Transport, k: Tensor, v: Tensor, halves: list[Heads]) -> None:
        self._transport, self._k, self._v = transport, k, v
        self._upcoming = deque(plan.steps)
        self._in_flight: deque[tuple[RingStep, Heads, InFlight]] = deque()
        if self._upcoming:
            # Only local work hides the first block, so it comes in two halves, and work starts on the first.
            # A relay must pass its block on whole, and a single K/V head has no halves.
            in_one_piece = plan.relayed or k.shape[2] == 1
            first_step = self._upcoming.popleft()
            for heads in [ALL_HEADS] if in_one_piece else halves:
                self._fetch(first_step, heads, in_hand=None)

    def __iter__(self) -> Iterator[tuple[RingStep, Heads, Tensor]]:
        while self._in_flight:
            step, heads, transfer = self._in_flight.popleft()
            block = transfer.wait()
            if self._upcoming and not self._in_flight:
                self._fetch(self._upcoming.popleft(), ALL_HEADS, in_hand=block)
            yield step, heads, block

    def _fetch(self, step: RingStep, heads: Heads, in_hand: Tensor | None) -> None:
        """Each receive is paired with a send: of this rank's own K/V, or in a relay of the block in hand."""
        if step.fetch.own_keys is None:
            assert in_hand is not None, "a relay begins with the rank's own keys"
            message = in_hand
        else:
            keys = step.fetch.own_keys.on(self._k.device)
            message = torch.cat([self._k[:, keys, heads.kv], self._v[:, keys, heads.kv]], dim=-1)
        self._in_flight.append((step, heads, InFlight(self._transport, step.fetch, message)))
