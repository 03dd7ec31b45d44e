r"""The schedule as data: what one rank receives, computes and sends in each ring step.

A rank keeps its queries. In each *ring step* it attends to one *block*: K/V of one other rank.
This is rank 1's plan for one causal document at cp = 3, on the direct route:

    keys' chunk         0 1 2 3 4 5
    its owner           0 1 2 2 1 0
    queries, chunk 1    # \ . . . .
    queries, chunk 4    # # # # \ .

               receives                   computes             sends
    local                                 1, 4 against 1, 4
    steps[0]   chunk 0 from rank 0        1, 4 against 0       chunk 1 to rank 2
    steps[1]   chunks 2, 3 from rank 2    4 against 2, 3       chunks 1, 4 to rank 0

Rank 1 never receives chunk 5, because none of its queries sees it. Each rank works out its own plan
from the layout and the mask, and the plans fit each other without any message.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.options import Route
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import CommonKeys, Mask
from ringspan.schedule.ranges import Ranges
from ringspan.schedule.stairs import without_stairs
from ringspan.schedule.sub_rings import partner
from ringspan.schedule.tiles import Tiles, cut_tiles

_TOKEN_BITS = 32  # a token's place in the row fits in these, so a rank's number can go above them


@dataclass(frozen=True)
class Transfer:
    """One message to `target`, and one of `incoming` tokens from `source`."""

    target: int
    source: int
    incoming: int
    # The rank's own keys: those to send (K/V), or those to add the arrival to (gradients).
    # None for a relay: pass on the block in hand, or add the arrival to the next block's gradient.
    own_keys: Ranges | None


@dataclass(frozen=True)
class RingStep:
    fetch: Transfer  # brings the block of K/V that the tiles index
    tiles: Tiles
    give_back: Transfer  # in the backward, takes that block's gradient towards its owner
    irregular: tuple[Tiles, ...] = ()  # more tiles on the same block, if the mask has irregular parts


@dataclass(frozen=True)
class Plan:
    local: Tiles  # against the rank's own keys
    steps: list[RingStep]  # one for each other rank
    relayed: bool  # whether blocks pass from neighbour to neighbour
    keys: Callable[[], Ranges]  # of the row: those of each block in turn, and then the rank's own. Few callers ask.
    irregular: tuple[Tiles, ...] = ()  # against the rank's own keys

    @property
    def all_tiles(self) -> list[Tiles]:
        """The regular tiles: the local ones, and then those of each ring step."""
        return [self.local, *(step.tiles for step in self.steps)]

    @property
    def irregular_tiles(self) -> list[Tiles]:
        return [*self.irregular, *(tiles for step in self.steps for tiles in step.irregular)]


def make_plan(layout: Layout, mask: Mask, rank: int, route: Route = "direct", key_layout: Layout | None = None) -> Plan:
    """The plan of `rank`. It serves the forward and the backward of every layer that has this mask.

    In cross-attention, the keys are other tokens than the queries, and have a `key_layout`.
    """
    query_runs = _Runs.of_layout(layout)
    runs = _Runs.of_layout(key_layout) if key_layout else query_runs
    sights = _sights(query_runs, runs, [mask, *mask.others, *mask.irregular])
    # Keys that no query sees are not sent, so the tiles number the others as they lie in the block that arrives.
    sent = runs.within(_keys_that_several_see(sights) if route == "neighbour" else sights.of(rank))
    queries = _Queries.of(query_runs, runs, mask, rank)
    blocks = queries.against(sent, range(runs.cp))
    if route == "neighbour":
        steps, (own,) = _relayed_steps(runs, sent, rank, blocks), queries.against(runs, [rank])
        owners = [(rank - distance) % runs.cp for distance in range(1, runs.cp)]
    else:
        steps, own = _direct_steps(runs, sights, rank, blocks, sent.counts), blocks[rank]
        owners = [step.fetch.source for step in steps]
    local = _with_common_keys(own.tiles, mask.common, runs, rank)
    return Plan(local, steps, route == "neighbour", partial(_keys, sent, owners, runs, rank), own.irregular)


def make_local_plan(layout: Layout, mask: Mask, rank: int, key_layout: Layout) -> Plan:
    """Only the queries that `rank` holds against the keys that it holds. It has no ring steps."""
    runs = _Runs.of_layout(key_layout)
    (own,) = _Queries.of(_Runs.of_layout(layout), runs, mask, rank).against(runs, [rank])
    return Plan(own.tiles, [], False, partial(runs.of, rank), own.irregular)


class _Block(NamedTuple):
    """The work on one rank's keys."""

    tiles: Tiles
    irregular: tuple[Tiles, ...]


class _Queries(NamedTuple):
    """What a rank's queries see, for each part of a mask."""

    regular: list[Mask]
    irregular: list[Mask]

    @classmethod
    def of(cls, runs: "_Runs", key_runs: "_Runs", mask: Mask, rank: int) -> "_Queries":
        kinds = [mask, *mask.others], mask.irregular
        return cls(*([_listed_queries(runs, key_runs, part, rank) for part in parts] for parts in kinds))

    def against(self, keys: "_Runs", ranks: Sequence[int]) -> list[_Block]:
        irregular = _tiles(self.irregular, keys, ranks) or [Tiles.of([])] * len(ranks)
        return [
            _Block(tiles, (replace(more, is_irregular=True),) if len(more.table) else ())
            for tiles, more in zip(_tiles(self.regular, keys, ranks), irregular, strict=True)
        ]


class _Runs:
    """Ranges of the row, each with an owner. An owner's are apart, and in the row's order. All tensors are [runs]."""

    def __init__(self, starts: Tensor, sizes: Tensor, owners: Tensor, cp: int) -> None:
        self.starts, self.sizes, self.owners, self.cp = starts, sizes, owners, cp
        self.stops = starts + sizes
        by_owner = owners.argsort(stable=True)
        # Lay one copy of the row for each rank end to end, so that one sorted search serves them all.
        self._stops = ((owners << _TOKEN_BITS) + self.stops)[by_owner]
        self._starts = pad(self._stops - sizes[by_owner], (0, 1), value=cp << _TOKEN_BITS)
        self._tokens_before_run = pad(sizes[by_owner].cumsum(0), (1, 0))

    @classmethod
    def of_layout(cls, layout: Layout) -> "_Runs":
        return cls(layout.starts, layout.sizes, layout.owners, layout.cp)

    @property
    def counts(self) -> list[int]:
        return self.sizes.new_zeros(self.cp).index_add_(0, self.owners, self.sizes).tolist()

    def of(self, owner: int) -> Ranges:
        mine = self.owners == owner
        return Ranges(self.starts[mine], self.sizes[mine])

    def owner_of(self, token: Tensor) -> Tensor:
        """For runs that fill the row, in its order."""
        return self.owners[torch.searchsorted(self.stops, token, right=True)]

    def within(self, ranges: Ranges) -> "_Runs":
        """For runs that fill the row, in its order: their parts in some ranges."""
        parts = Ranges(self.starts, self.sizes).picked(ranges)
        return _Runs(parts.starts, parts.sizes, self.owner_of(parts.starts), self.cp)

    def held_before(self, owner: Tensor | int, token: Tensor) -> Tensor:
        """How many tokens before `token` are in `owner`'s runs: the token's local index, if that rank held it."""
        origin = torch.as_tensor(owner, device="cpu") << _TOKEN_BITS
        return self._tokens_before(origin + token) - self._tokens_before(origin)

    def _tokens_before(self, place: Tensor) -> Tensor:
        run = torch.searchsorted(self._stops, place, right=True)  # the first one that ends after the place
        return self._tokens_before_run[run] + (place - self._starts[run]).clamp_(min=0)


def _keys(sent: _Runs, owners: list[int], runs: _Runs, rank: int) -> Ranges:
    parts = [*map(sent.of, owners), runs.of(rank)]
    return Ranges(torch.cat([part.starts for part in parts]), torch.cat([part.sizes for part in parts]))


def _listed_queries(runs: _Runs, key_runs: _Runs, mask: Mask, rank: int) -> Mask:
    """This rank's queries at which what they see of any run may change its course, with their neighbours.

    Between them every edge goes straight on, so a plan costs runs and documents, and not tokens.
    The result numbers its queries within the shard, and its keys within the row.
    """
    borders = pad(runs.stops, (1, 0))
    turns = torch.cat([borders, mask.queries, mask.crossings(pad(key_runs.stops, (1, 0)))])
    tokens = torch.cat([turns - 1, turns, turns + 1]).clamp_(0, int(borders[-1]) - 1)
    tokens = tokens[runs.owner_of(tokens) == rank].unique()
    return Mask(runs.held_before(rank, tokens), *mask.at(tokens))


def _tiles(queries: Sequence[Mask], keys: _Runs, ranks: Sequence[int]) -> list[Tiles]:
    """Against the `keys` of each of these ranks. A shard keeps the row's order, so an interval stays one."""
    owners = torch.tensor(ranks, device="cpu")[:, None]
    by_part = [
        cut_tiles(part.queries, keys.held_before(owners, part.start), keys.held_before(owners, part.stop))
        for part in queries
    ]
    return [Tiles(torch.cat([without_stairs(tiles).table for tiles in parts])) for parts in zip(*by_part, strict=True)]


def _with_common_keys(local: Tiles, common: CommonKeys | None, runs: _Runs, rank: int) -> Tiles:
    if common is None:
        return local
    tokens = runs.of(rank).expanded()
    start, stop = (edge[tokens][None] + len(tokens) for edge in (common.start, common.stop))
    (more,) = cut_tiles(torch.arange(len(tokens), device="cpu"), start, stop)
    return Tiles(torch.cat([local.table, more.table]))


def _sights(runs: _Runs, key_runs: _Runs, parts: Sequence[Mask]) -> _Runs:
    """The keys that each rank holds or its queries see, with that rank as their owner, rank by rank."""
    origins = key_runs.owners << _TOKEN_BITS
    starts, stops = [origins + key_runs.starts], [origins + key_runs.stops]
    for part in parts:
        # Cut the row wherever the owner changes or an edge may jump. A cut sees from its first start to its last stop.
        firsts = torch.cat([runs.starts, part.queries]).unique()
        lasts = torch.cat([firsts[1:], runs.stops[-1:]]) - 1
        origins = runs.owner_of(firsts) << _TOKEN_BITS
        starts.append(origins + part.at(firsts)[0])
        stops.append(origins + part.at(lasts)[1])
    start, stop = torch.cat(starts), torch.cat(stops)

    # Join the intervals that touch or overlap.
    sees_keys = start < stop
    start, order = start[sees_keys].sort()
    reach = stop[sees_keys][order].cummax(0).values
    is_apart = start[1:] > reach[:-1]
    start, stop = start[pad(is_apart, (1, 0), value=True)], reach[pad(is_apart, (0, 1), value=True)]
    readers = start >> _TOKEN_BITS
    return _Runs(start - (readers << _TOKEN_BITS), stop - start, readers, runs.cp)


def _direct_steps(
    runs: _Runs, sights: _Runs, rank: int, blocks: list[_Block], block_sizes: list[int]
) -> list[RingStep]:
    """An owner sends just the keys that are seen, and gets their gradients back."""
    start, stop = runs.held_before(rank, sights.starts), runs.held_before(rank, sights.stops)
    per_reader = sights.owners.bincount(minlength=runs.cp).tolist()
    wanted = list(map(Ranges, start.split(per_reader), (stop - start).split(per_reader)))

    steps = []
    for step in range(1, runs.cp):
        owner, reader = partner(rank, step, runs.cp, -1), partner(rank, step, runs.cp, 1)
        fetch = Transfer(target=reader, source=owner, incoming=block_sizes[owner], own_keys=wanted[reader])
        give_back = Transfer(target=owner, source=reader, incoming=len(wanted[reader]), own_keys=wanted[reader])
        steps.append(RingStep(fetch, blocks[owner].tiles, give_back, blocks[owner].irregular))
    return steps


def _relayed_steps(runs: _Runs, shared: _Runs, rank: int, blocks: list[_Block]) -> list[RingStep]:
    """Keys that any other rank sees go round from p to p + 1, and their gradients follow them home."""
    block_sizes, mine = shared.counts, shared.of(rank)
    own_keys = Ranges(runs.held_before(rank, mine.starts), mine.sizes)

    ahead, behind = (rank + 1) % runs.cp, (rank - 1) % runs.cp
    steps = []
    for distance in range(1, runs.cp):
        owner = (rank - distance) % runs.cp
        is_first, is_last = distance == 1, distance == runs.cp - 1
        fetch = Transfer(ahead, behind, block_sizes[owner], own_keys if is_first else None)
        # The rank behind has just worked on the block that comes here next, and sends that one's gradient.
        give_back = Transfer(ahead, behind, block_sizes[owner - 1], own_keys if is_last else None)
        steps.append(RingStep(fetch, blocks[owner].tiles, give_back, blocks[owner].irregular))
    return steps


def _keys_that_several_see(sights: _Runs) -> Ranges:
    """A rank's sight includes its own keys, so these are the keys that a rank other than their owner sees."""
    edges = torch.cat([sights.starts, sights.stops]).unique()
    begun, ended = (torch.searchsorted(x.sort().values, edges[:-1], right=True) for x in (sights.starts, sights.stops))
    by_several = begun - ended > 1
    return Ranges(edges[:-1][by_several], edges.diff()[by_several])
