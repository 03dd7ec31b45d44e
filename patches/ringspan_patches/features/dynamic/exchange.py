"""All-to-alls between the *owner* of a token, whose batch it is in, and the rank that computes it.

Gradients go back the same way, with no factor. Ranks may use different outputs in their losses, so all vectors that
travel together are one node of the graph, which every rank's backward passes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan.comm.collectives import all_to_all
from ringspan.comm.host_link import any_rank
from ringspan.sharded.spread import pick
from ringspan_patches.features.dynamic.batch import Members
from ringspan_patches.model.shard import Shard


class _Route(NamedTuple):
    leaving: list[int]  # how many tokens go to each rank
    arriving: list[int]


class Exchange:
    """For one pooled step."""

    def __init__(self, members: Members, shard: Shard) -> None:
        self.members, self.shard, self.transport = members, shard, members.transport
        self._first, self._stop = members.edges[self.transport.rank : self.transport.rank + 2]

    def from_owners(self, own: Tensor) -> Tensor:
        """From [this rank's computed tokens, ...] to [local tokens, ...]. A spare token gets zeros."""
        sent, route, order = self._outwards
        (arrived,) = _Travel.apply(self.members, route, None, pick(own, sent))[1:]
        return torch.cat([pick(arrived, order), own.new_zeros(len(self.shard.slots) - len(order), *own.shape[1:])])

    def to_owners(self, by_slot: Sequence[Tensor], onward: Tensor | None = None) -> tuple[Any, list[Tensor]]:
        """Each from [served slots, ...] to [this rank's computed tokens, ...].

        `onward` is handed through, so that a rank whose loss needs only that still sends the others their gradients.
        """
        route, order = self._homewards
        onward, *arrived = _Travel.apply(self.members, route, onward, *by_slot)
        return onward, [pick(x, order) for x in arrived]

    def owners_of(self, slots: Tensor) -> Tensor:
        return torch.searchsorted(torch.tensor(self.members.edges[1:], device="cpu"), slots, right=True)

    @cached_property
    def _outwards(self) -> tuple[Tensor, _Route, Tensor]:
        shard = self.shard
        wanted = shard.slots_by_rank.expanded().split(shard.layout.counts)
        sent = [slots[(slots >= self._first) & (slots < self._stop)] - self._first for slots in wanted]
        owners = self.owners_of(shard.slots[: shard.count])
        return torch.cat(sent), _Route(list(map(len, sent)), self._counts(owners)), _places_by(owners)

    @cached_property
    def _homewards(self) -> tuple[_Route, Tensor]:
        servers = self.shard.token_owners[self._first : self._stop]
        return _Route(self._counts(self.owners_of(self.shard.served_slots)), self._counts(servers)), _places_by(servers)

    def _counts(self, ranks: Tensor) -> list[int]:
        return ranks.bincount(minlength=self.transport.size).tolist()


def _places_by(sources: Tensor) -> Tensor:
    """Where each token is among those that arrive, which are sorted by the rank that sent them."""
    return sources.argsort(stable=True).argsort()


def _send(members: Members, route: _Route, x: Tensor) -> Tensor:
    shapes = [(count, *x.shape[1:]) for count in route.arriving]
    return torch.cat(all_to_all(x.split(route.leaving), shapes, members.transport))


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, members: Members, route: _Route, onward: Tensor | None, *tensors: Tensor) -> Any:
        ctx.members, ctx.back = members, _Route(route.arriving, route.leaving)
        ctx.set_materialize_grads(False)
        arrived = [_send(members, route, x) for x in tensors]
        ctx.outlines = [(x.shape, x.dtype) for x in arrived]
        return None if onward is None else onward.detach(), *arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, onward: Tensor | None, *grads: Tensor | None) -> Any:
        members = ctx.members
        are_used = any_rank([grad is not None for grad in grads], members.transport, members.device)

        def send_back(grad: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Tensor:
            return _send(
                members, ctx.back, torch.zeros(shape, dtype=dtype, device=members.device) if grad is None else grad
            )

        each = zip(grads, ctx.outlines, are_used, strict=True)
        return None, None, onward, *(send_back(grad, *outline) if is_used else None for grad, outline, is_used in each)
