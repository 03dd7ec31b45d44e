"""Which rank holds each token of a sharded tensor, and the differentiable exchanges between the ranks.

Gradients here are those of one process: a rank has its own tokens' part of a sharded tensor's gradient, and the whole
gradient of a plain one. So each exchange is linear, and its backward is the opposite exchange:

    gather the tokens   <->  keep this rank's
    sum over the ring   <->  use a plain tensor, such as a weight, on this rank's tokens
    move tokens         <->  move them back
    split by features   <->  split by tokens
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.agreement import meet
from ringspan.comm.collectives import all_to_all, gather_tokens, summed_by_averaging
from ringspan.comm.transport import Transport
from ringspan.options import Options
from ringspan.schedule.ranges import Selection, to_device

Exchange = Callable[[Tensor], Tensor]
MOST_PIECES = 64  # of one token, if each is to have an owner of its own


class NotLocal(Exception):
    """An operation cannot run on the ranks' parts, so its operands must be gathered."""


@dataclass(frozen=True, eq=False)
class ShardGroup:
    """What all tensors that derive from one forward share."""

    transport: Transport
    device: torch.device  # the one that messages travel on
    rows: int  # the batch size. A result with no more tokens than this becomes plain,
    few: int  # and so does one with no more numbers than this for each token
    run: Any = None  # inside a decoder: what knows the batch. Its `attend` runs attention on the ring.
    serial: int = field(default_factory=itertools.count().__next__)  # higher for a later forward
    options: Options = field(default_factory=Options)  # for attention
    is_averaged: Callable[[Tensor], bool] | None = None  # whether DDP, FSDP or ZeRO will average a tensor's gradient

    def is_same(self, other: "ShardGroup") -> bool:
        return list(self.transport.names) == list(other.transport.names)

    def sum(self, share: Tensor) -> Tensor:
        """All-reduce: the sum of all ranks' shares, as a plain tensor."""
        self.meet("a sum", share.shape)
        return _Linear.apply(share, self, self._sum, _unchanged)

    def use(self, plain: Tensor) -> Tensor:
        """Mark a replicated tensor for use on this rank's tokens. Its gradient is all-reduced, now or later."""
        if not plain.requires_grad:
            return plain
        if self.is_averaged is not None and self.is_averaged(plain):
            return summed_by_averaging(plain, self.transport)
        return _Linear.apply(plain, self, _unchanged, self._sum)

    def meet(self, *purpose: object) -> None:
        meet(purpose, self.transport, self.device)

    def _sum(self, share: Tensor) -> Tensor:
        wide = torch.promote_types(share.dtype, torch.float32) if share.is_floating_point() else share.dtype
        return self.transport.all_reduce(share.to(self.device, wide, copy=True)).to(share)


class Spread:
    """A rank holds its tokens in their order, along the first axis of its part."""

    pieces = 1  # see `FinerSpread`

    def __init__(self, ring: ShardGroup, owners: Tensor, is_derived: bool = False) -> None:
        self.ring, self._owners = ring, owners
        self.is_derived = is_derived  # by a rule, such as a shift. Otherwise it is how the model laid out its batch.
        self._expanded: dict[int, Spread] = {}
        self._coordinates: dict[tuple[tuple[int, ...], torch.device], list[Tensor]] = {}

    @classmethod
    def even(cls, ring: ShardGroup, tokens: int) -> "Spread":
        return cls(ring, torch.arange(tokens, device="cpu") * ring.transport.size // max(1, tokens), is_derived=True)

    @property
    def owners(self) -> Tensor:
        """The rank that holds each token: [tokens], on the host."""
        return self._owners

    @cached_property
    @torch.inference_mode(False)  # a later operation may save it for its backward
    def mine(self) -> Tensor:
        """The numbers of this rank's tokens: [local tokens], on the host."""
        return (self.owners == self.ring.transport.rank).nonzero()[:, 0]

    @cached_property
    def count(self) -> int:
        return len(self.mine)

    def coordinates(self, sizes: tuple[int, ...], device: torch.device) -> list[Tensor]:
        """For tokens that fill axes of these sizes: where along each axis this rank's are."""
        if (sizes, device) not in self._coordinates:
            with torch.inference_mode(False):
                self._coordinates[sizes, device] = [
                    to_device(self.mine // max(1, math.prod(sizes[axis + 1 :])) % max(1, size), device)
                    for axis, size in enumerate(sizes)
                ]
        return self._coordinates[sizes, device]

    def with_owners(self, owners: Tensor) -> "Spread":
        return Spread(self.ring, owners, is_derived=True)

    def select(self, tokens: Tensor) -> tuple["Spread", Selection]:
        """The spread of some tokens, in any order, and where in its part this rank has those that it holds."""
        spread = self.with_owners(self.owners[tokens])
        places = torch.searchsorted(self.mine, tokens[spread.mine])
        if (places.diff() == 1).all():
            first = int(places[0]) if len(places) else 0
            return spread, slice(first, first + len(places))
        return spread, places

    def finer(self, pieces: int) -> "Spread":
        """With each of the batch's own tokens in this many pieces."""
        return self if pieces == 1 else FinerSpread(self, pieces)

    def expanded(self, pieces: int) -> "Spread":
        """The same with an owner for each piece. Every layer's router asks for the same one."""
        if pieces > MOST_PIECES:
            raise NotLocal
        if pieces not in self._expanded:
            self._expanded[pieces] = self.with_owners(self.owners.repeat_interleave(pieces))
        return self._expanded[pieces]

    def one_for_each_holder(self) -> "Spread":
        """One token on each rank that has any."""
        return self.with_owners(self._counts.nonzero()[:, 0])

    def by_group(self, groups: Tensor) -> tuple["Spread", Tensor, Tensor]:
        """For a label on each token: one entry for each label on each rank that has it, such as a partial sum.

        Returns the entries' spread, each entry's label, and for each local token its entry's place on this rank.
        """
        ranks = self.ring.transport.size
        pairs, entries = (groups * ranks + self.owners).unique(return_inverse=True)
        spread = self.with_owners(pairs % ranks)
        return spread, pairs // ranks, torch.searchsorted(spread.mine, entries[self.mine])

    @cached_property
    def _counts(self) -> Tensor:
        return self.owners.bincount(minlength=self.ring.transport.size)

    def gather(self, part: Tensor) -> Tensor:
        """All-gather from [local tokens, ...] to [tokens, ...]."""
        self.ring.meet("a gather", len(self.owners), part.shape[1:], part.dtype)
        return _Linear.apply(part, self.ring, self._gather, self.keep_mine)

    def move(self, part: Tensor, to: "Spread") -> Tensor:
        """This rank's part of the same tensor under another spread."""
        if to is self or to.owners is self.owners or torch.equal(to.owners, self.owners):
            return part
        self.ring.meet("a move", len(self.owners), part.shape[1:], part.dtype)
        return _Linear.apply(part, self.ring, partial(self._move, to), partial(to._move, self))

    def fetch(self, part: Tensor, sources: Tensor, to: "Spread") -> Tensor:
        """The part, under `to`, of a tensor whose token i is this one's token `sources[i]`. None is sent twice."""
        wanted, tokens, places = to.by_group(sources)
        held, selection = self.select(tokens)
        return pick(held.move(pick(part, selection), wanted), places)

    def add_up(self, part: Tensor, targets: Tensor, to: "Spread") -> Tensor:
        """The opposite: the part, under `to`, of a tensor to whose token `targets[i]` this one's token i is added."""
        held, tokens, places = self.by_group(targets)
        wanted, _ = to.select(tokens)
        arrived = held.move(sum_into(part, places, held.count), wanted)
        return sum_into(arrived, torch.searchsorted(to.mine, tokens[wanted.mine]), to.count)

    def split_by_features(self, part: Tensor) -> Tensor:
        """An all-to-all from [local tokens, ranks * width] to [tokens, width]."""
        self.ring.meet("an all-to-all", len(self.owners), part.shape[1:], part.dtype)
        return _Linear.apply(part, self.ring, self._split_by_features, self._split_by_tokens)

    def split_by_tokens(self, columns: Tensor) -> Tensor:
        """The all-to-all from [tokens, width] back to [local tokens, ranks * width]."""
        return _Linear.apply(columns, self.ring, self._split_by_tokens, self._split_by_features)

    def _split_by_features(self, part: Tensor) -> Tensor:
        ring = self.ring
        leaving = part.to(ring.device).tensor_split(ring.transport.size, dim=1)
        shapes: list[tuple[int, ...]] = [(count, leaving[0].shape[1]) for count in self._counts.tolist()]
        by_owner = torch.cat(all_to_all(leaving, shapes, ring.transport))
        return pick(by_owner, self.owners.argsort(stable=True).argsort()).to(part.device)

    def _split_by_tokens(self, columns: Tensor) -> Tensor:
        ring = self.ring
        leaving = pick(columns.to(ring.device), self.owners.argsort(stable=True)).split(self._counts.tolist())
        shapes: list[tuple[int, ...]] = [(self.count, columns.shape[1])] * ring.transport.size
        return torch.cat(all_to_all(leaving, shapes, ring.transport), dim=1).to(columns.device)

    def _gather(self, part: Tensor) -> Tensor:
        ring = self.ring
        places = to_device(self.owners.argsort(stable=True), ring.device).split(self._counts.tolist())
        return gather_tokens(part.to(ring.device), places, len(self.owners), ring.transport).to(part.device)

    def keep_mine(self, whole: Tensor) -> Tensor:
        """From [tokens, ...] to [local tokens, ...]."""
        return pick(whole, self.mine)

    def _move(self, to: "Spread", part: Tensor) -> Tensor:
        ring, targets, sources = self.ring, to.owners[self.mine], self.owners[to.mine]
        leaving, arriving = (ranks.bincount(minlength=ring.transport.size).tolist() for ranks in (targets, sources))
        by_target = pick(part.to(ring.device), targets.argsort(stable=True))
        shapes = [(count, *part.shape[1:]) for count in arriving]
        by_source = torch.cat(all_to_all(by_target.split(leaving), shapes, ring.transport))
        return pick(by_source, sources.argsort(stable=True).argsort()).to(part.device)


class FinerSpread(Spread):
    """For features that a reshape has merged with the tokens, as `view(-1)` does. Each piece then counts as a token.

    Logits have too many to list, but can still be summed, combined with their like, and reshaped back.
    """

    def __init__(self, coarse: Spread, pieces: int) -> None:
        super().__init__(coarse.ring, coarse.owners, coarse.is_derived)
        self._coarse, self.pieces = coarse, pieces

    @property
    def owners(self) -> Tensor:
        return self._coarse.expanded(self.pieces).owners

    @cached_property
    def mine(self) -> Tensor:
        return self._coarse.expanded(self.pieces).mine

    @cached_property
    def count(self) -> int:
        return self._coarse.count * self.pieces

    def finer(self, pieces: int) -> Spread:
        return self._coarse.finer(pieces)

    def one_for_each_holder(self) -> Spread:
        return self._coarse.one_for_each_holder()

    def gather(self, part: Tensor) -> Tensor:
        return self._coarse.gather(self._by_token(part)).flatten(0, 1)

    def keep_mine(self, whole: Tensor) -> Tensor:
        return self._coarse.keep_mine(self._by_token(whole)).flatten(0, 1)

    def move(self, part: Tensor, to: Spread) -> Tensor:
        if isinstance(to, FinerSpread) and to.pieces == self.pieces:
            return self._coarse.move(self._by_token(part), to._coarse).flatten(0, 1)
        return super().move(part, to)

    def _by_token(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(x) // self.pieces, self.pieces))


def pick(x: Tensor, rows: Selection) -> Tensor:
    """`x[rows]`, for rows on the host."""
    return x[rows] if isinstance(rows, slice) else x.index_select(0, to_device(rows, x.device))


def sum_into(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """[count, ...], with `x[i]` added to row `rows[i]`."""
    return x.new_zeros(count, *x.shape[1:]).index_add_(0, to_device(rows, x.device), x)


def _unchanged(x: Tensor) -> Tensor:
    return x.detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: ShardGroup, there: Exchange, back: Exchange) -> Tensor:
        ctx.opposite = ring, back, there
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # Even where nothing is sent: a rank that waits in a gather of its own must hear that the others have moved on.
        ctx.opposite[0].meet("a backward")
        if hasattr(grad, "full_tensor"):  # a custom function may give a sharded gradient to a plain input
            grad = grad.full_tensor()
        return _Linear.apply(grad, *ctx.opposite), None, None, None
