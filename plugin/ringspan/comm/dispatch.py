"""Sending tokens to the ranks that hold their experts, and adding up what comes back.

A token travels once to each rank that has any of its experts, however many of them are there:

    experts    0 1 | 2 3         token a chose 0 and 1   ->  rank 0 returns their weighted sum
    rank        0  |  1          token b chose 1 and 2   ->  each rank returns its term
"""

from typing import Any

import torch
from torch import Tensor

from ringspan.comm.transport import Transport


class Dispatch:
    """One round trip. Every rank of `transport` makes one, and calls `send` and then `combine`."""

    def __init__(self, owners: Tensor, transport: Transport) -> None:
        """`owners` is [tokens, choices]: the rank that holds each chosen expert."""
        ranks = torch.arange(transport.size, device=owners.device)
        is_there = owners == ranks[:, None, None]  # [ranks, tokens, choices]
        goes = is_there.any(2)
        # The sizes of the messages depend on the routing, so this is the one place where the host waits for it.
        mine = torch.stack([goes.sum(1), is_there.sum((1, 2))])
        tokens, choices = transport.all_gather(mine, "to send tokens to their experts").cpu().unbind(1)  # [from, to]
        self._transport, self._total = transport, len(owners)
        self._outgoing, self._incoming = tokens[transport.rank].tolist(), tokens[:, transport.rank].tolist()
        self._tokens = goes.nonzero_static(size=sum(self._outgoing))[:, 1]  # of each row that is sent
        self.choices_here = int(choices[:, transport.rank].sum())  # of all ranks' tokens, for this rank's experts

    def send(self, *values: Tensor) -> tuple[Tensor, ...]:
        """From [this rank's tokens, ...] to [the tokens of all ranks that have an expert here, ...]."""
        return _Exchange.apply(self._transport, self._outgoing, self._incoming, *(x[self._tokens] for x in values))

    def combine(self, terms: Tensor) -> Tensor:
        """Send the experts' results back to their tokens' ranks, and sum them for each token."""
        (returned,) = _Exchange.apply(self._transport, self._incoming, self._outgoing, terms)
        return sum_by_token(returned, self._tokens, self._total)


def sum_by_token(terms: Tensor, tokens: Tensor, total: int) -> Tensor:
    """[total, width]. On a GPU `index_add` would sum in any order, and ranks that repeat work would drift apart."""
    return terms.new_zeros(total, terms.shape[1]).index_put_((tokens,), terms, accumulate=True)


class _Exchange(torch.autograd.Function):
    """An all-to-all of several tensors in one batch. Each is sorted by the rank that its rows go to."""

    @staticmethod
    def forward(
        ctx: Any, transport: Transport, outgoing: list[int], incoming: list[int], *values: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.transport, ctx.sent, ctx.received = transport, outgoing, incoming
        return tuple(_exchange(transport, outgoing, incoming, list(values)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[3:]
        needed = [grad for grad, wants in zip(grads, wanted, strict=True) if wants]
        arrivals = iter(_exchange(ctx.transport, ctx.received, ctx.sent, needed))
        return None, None, None, *(next(arrivals) if wants else None for wants in wanted)


def _exchange(transport: Transport, outgoing: list[int], incoming: list[int], values: list[Tensor]) -> list[Tensor]:
    arrivals = [x.new_empty(sum(incoming), *x.shape[1:]) for x in values]
    sends = [message for x in values for message in enumerate(x.detach().split(outgoing))]
    receives = [message for x in arrivals for message in enumerate(x.split(incoming))]
    transport.exchange(sends, receives)()
    return arrivals
