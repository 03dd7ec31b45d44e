"""Differentiable exchanges among all ranks of a transport. Ranks may hold unequal token counts.

This is the only file that knows the factor of cp in the gradient. Each rank backpropagates through
its own tokens, so one process's gradient is the *sum* over the ring, but DDP, FSDP and ZeRO *average*:

    whole input -> with_whole_gradient -> this rank's tokens -> model -> unshard -> loss
    gradient:            / cp                                             x cp
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.transport import Transport
from ringspan.schedule.ranges import Ranges


def _all_to_all(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], transport: Transport) -> list[Tensor]:
    """Send `parts[r]` to rank r, and receive a tensor of `shapes[r]` from it."""
    arrivals = [parts[0].new_empty(shape) for shape in shapes]
    wait = transport.exchange(list(enumerate(parts)), list(enumerate(arrivals)))
    wait()
    return arrivals


def gather_tokens(local: Tensor, places: Sequence[Tensor], total: int, transport: Transport) -> Tensor:
    """[total, ...] with rank r's tokens at `places[r]` and zeros elsewhere. It has no backward."""
    # A collective takes parts of one size. Ranks hold nearly equal shares, so the padding is small.
    padded = local.new_empty(max(1, *map(len, places)), *local.shape[1:])
    padded[: len(local)] = local
    parts = transport.all_gather(padded, "to gather a result")
    whole = local.new_zeros(total, *local.shape[1:])
    for place, part in zip(places, parts, strict=True):
        whole[place] = part[: len(place)]
    return whole


def leaving_the_shard(local: Tensor, transport: Transport) -> Tensor:
    """The identity, with its gradient times cp: for tokens that leave the layers without `unshard`."""
    return _ScaledGradient.apply(local, transport.size)


def entering_the_shard(local: Tensor, transport: Transport) -> Tensor:
    """The identity, with its gradient over cp: for tokens that enter a layer whose gradients will be averaged."""
    return _ScaledGradient.apply(local, 1 / transport.size)


def summed_by_averaging(weight: Tensor, transport: Transport) -> Tensor:
    """`weight` unchanged, with its gradient times cp, so that the mean of the ranks' shares is their sum."""
    return _ScaledGradient.apply(weight, transport.size)


def serving_all_ranks(weight: Tensor, transport: Transport) -> Tensor:
    """`weight` unchanged, for a use on the tokens of all these ranks. Its gradient is their mean, not their sum."""
    return averaged_over(weight, transport.size)


def averaged_over(weight: Tensor, ranks: int) -> Tensor:
    """`weight` unchanged, where the gradients of this many ranks are going to be summed."""
    return _ScaledGradient.apply(weight, 1 / ranks)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        # DDP sends None back through an output that the loss ignores. Zeros would make its weights count as used.
        ctx.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad * ctx.factor, None


def unshard(local: Tensor, places: Sequence[Tensor], total: int, transport: Transport) -> Tensor:
    """[total, ...] on every rank, with rank r's tokens at `places[r]` and zeros elsewhere.

    Every rank must go on to compute the same loss from it. Weight gradients, averaged over the
    ring, are then those of one process.
    """
    return _Unshard.apply(local, places, total, transport)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, places: Sequence[Tensor], total: int, transport: Transport) -> Tensor:
        ctx.mine, ctx.cp = places[transport.rank], transport.size
        return gather_tokens(local, places, total, transport)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # Every rank has the whole gradient already, so nothing is sent.
        return grad[ctx.mine] * ctx.cp, None, None, None


def with_whole_gradient(whole: Tensor, places: Sequence[Tensor], transport: Transport) -> Tensor:
    """`whole` [total, ...] unchanged, for an input of which rank r goes on to use only `whole[places[r]]`.

    Its backward gives every rank the gradient that one process would have, with zeros at the places
    of no rank. An input may be outside DDP or FSDP, so nothing else would average it over the ring.
    The messages travel on the device of `places`, which need not be that of `whole`.
    """
    return _WholeGradient.apply(whole, places, transport)


class _WholeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, places: Sequence[Tensor], transport: Transport) -> Tensor:
        ctx.places, ctx.transport = places, transport
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        mine = ctx.places[ctx.transport.rank]
        local = grad[mine.to(grad.device)].to(mine.device)
        # This undoes the factor cp that `unshard` put into the gradient.
        return unshard(local, ctx.places, len(grad), ctx.transport).to(grad.device) / ctx.transport.size, None, None


def all_to_all(parts: Sequence[Tensor], shapes: list[tuple[int, ...]], transport: Transport) -> tuple[Tensor, ...]:
    """Send `parts[r]` to rank r, and receive a tensor of `shapes[r]` from it. Gradients go back unscaled."""
    return _AllToAll.apply(transport, shapes, *parts)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transport: Transport, shapes: list[tuple[int, ...]], *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.transport, ctx.shapes = transport, [part.shape for part in parts]
        return tuple(_all_to_all(parts, shapes, transport))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_all_to_all(grads, ctx.shapes, ctx.transport)


@dataclass(frozen=True, eq=False)
class HeadExchange:
    """Trades a rank's tokens of all heads for all ranks' tokens, in order, of its share of the heads."""

    transport: Transport
    counts: list[int]  # tokens per rank
    order: Tensor  # sorts the ranks' tokens, laid end to end
    inverse: Tensor  # undoes that sort

    @classmethod
    def among(cls, transport: Transport, runs: Sequence[Ranges], device: torch.device) -> "HeadExchange":
        """The exchange for a layout in which rank r holds the token ranges `runs[r]`."""
        starts, sizes = torch.cat([held.starts for held in runs]), torch.cat([held.sizes for held in runs])
        in_order = starts.argsort()
        order = Ranges((sizes.cumsum(0) - sizes)[in_order], sizes[in_order]).expanded(device)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
        return cls(transport, [len(held) for held in runs], order, inverse)

    def gather(self, x: Tensor) -> Tensor:
        """[batch, local tokens, ...] to [batch, all tokens, ...]. The ranks' gradients are summed."""
        return self._collect([x] * self.transport.size)

    def to_heads(self, x: Tensor) -> Tensor:
        """[batch, local tokens, heads, ...] to [batch, all tokens, local heads, ...]."""
        return self._collect(x.tensor_split(self.transport.size, dim=2))

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """[batch, all tokens, local heads, ...] to [batch, local tokens, `heads`, ...]."""
        ranks, mine = self.transport.size, self.counts[self.transport.rank]
        parts = x.index_select(1, self.inverse).split(self.counts, dim=1)
        heads_by_rank = [heads // ranks + (rank < heads % ranks) for rank in range(ranks)]  # as `tensor_split` deals
        shapes = [(len(x), mine, count, *x.shape[3:]) for count in heads_by_rank]
        return torch.cat(_AllToAll.apply(self.transport, shapes, *parts), dim=2)

    def _collect(self, parts: Sequence[Tensor]) -> Tensor:
        """Send `parts[r]` to rank r, and put the tokens that arrive in sequence order."""
        batch, _, *rest = parts[self.transport.rank].shape
        shapes = [(batch, count, *rest) for count in self.counts]
        return torch.cat(_AllToAll.apply(self.transport, shapes, *parts), dim=1).index_select(1, self.order)
