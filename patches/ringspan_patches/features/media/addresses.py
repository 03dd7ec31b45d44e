"""Addresses: one integer in place of each vector, so that a model can merge text and images without having them.

A model embeds the text, runs its encoders, and scatters their features over the placeholders, all before its decoder
tells which rank gets which token. That code only moves vectors about, so it works as well on vectors of width 1:

    embeddings   0 1 2 3 4 5 6 7       [rows, length, 1]
    features     8 9 10                [features, 1]
    merged       0 1 8 9 10 5 6 7      by the model's own masked_scatter, after its own count of the placeholders
    rank 1       . . 8 9 10 5 . .      it embeds token 5, and gets three features from the ranks that made them
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.collectives import all_to_all, leaving_the_shard, unshard
from ringspan.comm.host_copies import HostCopies
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import to_device
from ringspan.sharded import Form, ShardGroup, Spread, wrap
from ringspan_patches.model.shard import Shard

# So high that a sum of two addresses, or any other integer in a model's outputs, is not taken for one.
_FIRST = 2**40
NOWHERE = 0
REMEDY = "ringspan does not expect that of this version of transformers. Pass inputs_embeds in place of input_ids."


@dataclass(frozen=True, eq=False)
class Lookup:
    """Vectors that any rank can make from token IDs."""

    ids: Tensor  # one for each vector, in any shape
    embed: Callable[[Tensor], Tensor]  # [1, tokens] to [1, tokens, ...]
    argument: str  # the decoder's argument that they go into

    def __len__(self) -> int:
        return self.ids.numel()


@dataclass(frozen=True, eq=False)
class Features:
    """One output of an encoder, of which each rank has made some vectors."""

    local: Tensor  # [this rank's vectors, width]
    owners: Tensor  # [vectors], on the host: the rank that has each. A rank keeps its own in this order.

    def __len__(self) -> int:
        return len(self.owners)

    def fetch(self, wanted: Sequence[Tensor], transport: Transport) -> Tensor:
        """[len(wanted[rank]), width], where `wanted[r]` numbers the vectors that rank r needs."""
        is_mine = self.owners == transport.rank
        local_row = is_mine.cumsum(0) - 1
        rows = [local_row[numbers[is_mine[numbers]]] for numbers in wanted]
        parts = self.local[to_device(torch.cat(rows), self.local.device)].split(list(map(len, rows)))
        senders = self.owners[wanted[transport.rank]]
        counts = senders.bincount(minlength=transport.size).tolist()
        shapes = [(count, *self.local.shape[1:]) for count in counts]
        by_sender = torch.cat(all_to_all(parts, shapes, transport))
        return by_sender[to_device(senders.argsort(stable=True).argsort(), self.local.device)]

    def whole(self, transport: Transport) -> Tensor:
        """[vectors, width] on every rank."""
        counts = self.owners.bincount(minlength=transport.size).tolist()
        places = to_device(self.owners.argsort(stable=True), self.local.device).split(counts)
        return unshard(self.local, places, len(self), transport)

    def as_whole(self, transport: Transport) -> Tensor:
        """The same as a sharded tensor, for which nothing is sent."""
        spread = Spread(ShardGroup(transport, self.local.device, rows=1, few=0), self.owners)
        return wrap(leaving_the_shard(self.local, transport), Form.of((len(self), *self.local.shape[1:]), [0], spread))


class AddressBook:
    """What the addresses of one forward stand for. All ranks of a ring issue the same ones."""

    def __init__(self, transport: Transport, copies: HostCopies) -> None:
        self.transport, self._copies = transport, copies
        self._firsts: dict[Lookup | Features, int] = {}
        self._next = _FIRST

    def issue(self, source: Lookup | Features, device: torch.device) -> Tensor:
        """[vectors, 1]"""
        self._firsts[source] = first = self._next
        self._next += len(source)
        return torch.arange(first, self._next, device=device)[:, None]

    def read(self, *values: object) -> list[Tensor]:
        """On the host, those of `values` that have the form of addresses. Read all at once, and it waits only once."""
        integers = (x for x in values if isinstance(x, Tensor) and x.dtype == torch.long)
        return self._copies.of(*(x for x in integers if x.shape[-1:] == (1,) and x.numel()))

    def issued(self, value: object) -> bool:
        """Whether `value` is a tensor of addresses, and of nothing else."""
        return any(((x >= _FIRST) & (x < self._next)).all() for x in self.read(value))

    def contents(self, addresses: Tensor) -> Tensor:
        """Integers on the host that are equal where the vectors are known to be: one table's, for one ID."""
        flat = self._flat_on_host(addresses)
        contents = flat.clone()
        for table, lookup in enumerate(self._firsts):
            if isinstance(lookup, Lookup):
                places, numbers = self._numbers(lookup, flat)
                contents[places] = -(table << 32) - self._flat_on_host(lookup.ids).long()[numbers]
        return contents.view(addresses.shape)

    def local(self, shard: Shard, addresses: Tensor, argument: str) -> Tensor:
        """The vectors for this rank's tokens, [1, local tokens, ...], from the addresses of all slots."""
        held = self._flat_on_host(addresses)[shard.slots_by_rank.expanded()]
        by_rank = held.split(shard.layout.counts)
        mine = pad(by_rank[self.transport.rank], (0, len(shard.slots) - shard.count), value=NOWHERE)
        vectors = self._looked_up(mine, argument, shard.device)
        for features in self._features_at(held):
            wanted = [self._numbers(features, theirs)[1] for theirs in by_rank]
            arrived = features.fetch(wanted, self.transport)
            if vectors is None:
                vectors = arrived.new_zeros(len(mine), arrived.shape[1])
            places = to_device(self._numbers(features, mine)[0], shard.device)
            vectors = vectors.index_copy(0, places, arrived.to(vectors.dtype))
        return torch.zeros(1, len(mine), 1, device=shard.device) if vectors is None else vectors[None]

    def whole(self, addresses: Tensor, made: dict[Features, Tensor], sharded: bool) -> Tensor:
        """The features at [..., 1] addresses as [..., width], on every rank. Calls may share what was `made`."""
        flat = self._flat_on_host(addresses)
        lowest, highest = torch.stack(flat.aminmax()).tolist()
        features = next(source for source, first in reversed(self._firsts.items()) if first <= lowest)
        if not isinstance(features, Features) or highest >= self._firsts[features] + len(features):
            raise UnsupportedError(f"The model returns an encoder's features mixed with other vectors. {REMEDY}")
        if features not in made:
            made[features] = features.as_whole(self.transport) if sharded else features.whole(self.transport)
        numbers = flat - self._firsts[features]
        is_run = bool((numbers.diff() == 1).all())  # then a view will do
        selection = slice(int(numbers[0]), int(numbers[-1]) + 1) if is_run else to_device(numbers, addresses.device)
        return made[features][selection].view(*addresses.shape[:-1], -1)

    def _flat_on_host(self, x: Tensor) -> Tensor:
        return self._copies.of(x)[0].flatten()

    def _looked_up(self, addresses: Tensor, argument: str, device: torch.device) -> Tensor | None:
        """Each table gets all local tokens, also those that are another's, so that every rank calls it alike."""
        vectors = None
        for lookup in self._firsts:
            if isinstance(lookup, Lookup) and lookup.argument == argument:
                places, numbers = self._numbers(lookup, addresses)
                numbers = torch.zeros_like(addresses).index_copy_(0, places, numbers)
                found = lookup.embed(lookup.ids.flatten()[to_device(numbers, lookup.ids.device)][None])[0]
                places = to_device(places, device)
                vectors = found if vectors is None else vectors.index_copy(0, places, found[places].to(vectors.dtype))
        return vectors

    def _features_at(self, addresses: Tensor) -> Iterator[Features]:
        for source in self._firsts:
            if isinstance(source, Features) and len(self._numbers(source, addresses)[0]):
                yield source

    def _numbers(self, source: Lookup | Features, addresses: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the addresses are the source's, and the vectors of it that they name."""
        numbers = addresses - self._firsts[source]
        places = ((numbers >= 0) & (numbers < len(source))).nonzero()[:, 0]
        return places, numbers[places]
