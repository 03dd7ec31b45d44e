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

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.options import Route
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Ranges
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


@dataclass(frozen=True)
class Plan:
    local: Tiles  # against the rank's own keys
    steps: list[RingStep]  # one for each other rank
    relayed: bool  # whether blocks pass from neighbour to neighbour

    @property
    def all_tiles(self) -> list[Tiles]:
        """The local tiles, and then those of each ring step."""
        return [self.local, *(step.tiles for step in self.steps)]


def make_plan(layout: Layout, mask: Mask, rank: int, route: Route = "direct") -> Plan:
    """The plan of `rank`. It serves the forward and the backward of every layer that has this mask."""
    runs = _Runs(layout.starts, layout.sizes, layout.owners, layout.cp)
    queries = _listed_queries(runs, mask, rank)
    if route == "neighbour":
        steps = _relayed_steps(runs, mask, rank, queries)
        return Plan(cut_tiles(*_intervals(queries, runs, [rank]))[0], steps, relayed=True)
    tiles, steps = _direct_steps(runs, mask, rank, queries)
    return Plan(tiles, steps, relayed=False)


class _Runs:
    """Ranges of the row, each with an owner, in the row's order. All tensors are [runs]."""

    def __init__(self, starts: Tensor, sizes: Tensor, owners: Tensor, cp: int) -> None:
        self.starts, self.sizes, self.owners, self.cp = starts, sizes, owners, cp
        self.stops = starts + sizes
        self.by_owner = owners.argsort(stable=True)
        # Lay one copy of the row for each rank end to end, so that one sorted search serves them all.
        self._stops = ((owners << _TOKEN_BITS) + self.stops)[self.by_owner]
        self._starts = pad(self._stops - sizes[self.by_owner], (0, 1), value=cp << _TOKEN_BITS)
        self._tokens_before_run = pad(sizes[self.by_owner].cumsum(0), (1, 0))

    def held_before(self, owner: Tensor | int, token: Tensor) -> Tensor:
        """How many tokens before `token` are in `owner`'s runs: the token's local index, if that rank held it."""
        origin = torch.as_tensor(owner, device="cpu") << _TOKEN_BITS
        return self._tokens_before(origin + token) - self._tokens_before(origin)

    def _tokens_before(self, place: Tensor) -> Tensor:
        run = torch.searchsorted(self._stops, place, right=True)  # the first one that ends after the place
        return self._tokens_before_run[run] + (place - self._starts[run]).clamp_(min=0)


class _Intervals(NamedTuple):
    """What some local queries see. These are the arguments of `cut_tiles`."""

    queries: Tensor  # [listed], numbered within the shard
    start: Tensor  # [listed] in the row, or [ranks, listed] among each rank's keys
    stop: Tensor


def _listed_queries(runs: _Runs, mask: Mask, rank: int) -> _Intervals:
    """This rank's queries at which what they see of any run may change its course, with their neighbours.

    Between them every edge goes straight on, so a plan costs runs and documents, and not tokens.
    """
    borders = pad(runs.stops, (1, 0))
    turns = torch.cat([borders, mask.queries, mask.crossings(borders)])
    tokens = torch.cat([turns - 1, turns, turns + 1]).clamp_(0, int(borders[-1]) - 1)
    tokens = tokens[runs.owners[torch.searchsorted(runs.stops, tokens, right=True)] == rank].unique()
    return _Intervals(runs.held_before(rank, tokens), *mask.at(tokens))


def _intervals(seen: _Intervals, keys: _Runs, ranks: Sequence[int]) -> _Intervals:
    """The same among the `keys` of each of these ranks. A shard keeps the row's order, so an interval stays one."""
    owners = torch.tensor(ranks, device="cpu")[:, None]
    return _Intervals(seen.queries, keys.held_before(owners, seen.start), keys.held_before(owners, seen.stop))


def _direct_steps(runs: _Runs, mask: Mask, rank: int, queries: _Intervals) -> tuple[Tiles, list[RingStep]]:
    """Local tiles, and steps in which an owner sends just the keys that are seen, and gets their gradients back."""
    seen = _without_unseen_keys(_intervals(queries, runs, range(runs.cp)))
    tiles = cut_tiles(*seen)
    block_sizes = seen.stop[:, -1].tolist() if len(seen.queries) else [0] * runs.cp
    wanted = _keys_wanted_from(rank, runs, mask)

    steps = []
    for step in range(1, runs.cp):
        owner, reader = partner(rank, step, runs.cp, -1), partner(rank, step, runs.cp, 1)
        fetch = Transfer(target=reader, source=owner, incoming=block_sizes[owner], own_keys=wanted[reader])
        give_back = Transfer(target=owner, source=reader, incoming=len(wanted[reader]), own_keys=wanted[reader])
        steps.append(RingStep(fetch, tiles[owner], give_back))
    return tiles[rank], steps


def _without_unseen_keys(seen: _Intervals) -> _Intervals:
    """Keys that no query sees are not sent, so number the others as they lie in the block that arrives."""
    previous_stop = pad(seen.stop, (1, 0))[:, :-1]
    follows_directly = seen.queries.diff(prepend=seen.queries[:1]) <= 1  # else those left out see the keys between
    unseen_before = ((seen.start - previous_stop).clamp_(min=0) * follows_directly).cumsum(1)
    return _Intervals(seen.queries, seen.start - unseen_before, seen.stop - unseen_before)


def _keys_wanted_from(rank: int, runs: _Runs, mask: Mask) -> list[Ranges]:
    """For each rank of the ring, the local keys of `rank` that its queries see."""
    readers = runs.owners[runs.by_owner]
    # A run sees from its first query's start to its last query's stop.
    start = runs.held_before(rank, mask.at(runs.starts)[0])[runs.by_owner]
    stop = runs.held_before(rank, mask.at(runs.stops - 1)[1])[runs.by_owner]
    # No key is sent twice, so leave out what the same reader's previous run has asked for.
    same_reader = readers.diff() == 0
    start = start.maximum(pad(stop[:-1] * same_reader, (1, 0)))
    runs_per_reader = readers.bincount(minlength=runs.cp).tolist()
    return list(map(Ranges, start.split(runs_per_reader), (stop - start).split(runs_per_reader)))


def _relayed_steps(runs: _Runs, mask: Mask, rank: int, queries: _Intervals) -> list[RingStep]:
    """Keys that any other rank sees go round from p to p + 1, and their gradients follow them home."""
    shared = _keys_that_others_see(runs, mask)
    tiles = cut_tiles(*_intervals(queries, shared, range(runs.cp)))
    block_sizes = shared.sizes.new_zeros(runs.cp).index_add_(0, shared.owners, shared.sizes).tolist()
    is_mine = shared.owners == rank
    own_keys = Ranges(runs.held_before(rank, shared.starts[is_mine]), shared.sizes[is_mine])

    ahead, behind = (rank + 1) % runs.cp, (rank - 1) % runs.cp
    steps = []
    for distance in range(1, runs.cp):
        owner = (rank - distance) % runs.cp
        is_first, is_last = distance == 1, distance == runs.cp - 1
        fetch = Transfer(ahead, behind, block_sizes[owner], own_keys if is_first else None)
        # The rank behind has just worked on the block that comes here next, and sends that one's gradient.
        give_back = Transfer(ahead, behind, block_sizes[owner - 1], own_keys if is_last else None)
        steps.append(RingStep(fetch, tiles[owner], give_back))
    return steps


def _keys_that_others_see(runs: _Runs, mask: Mask) -> _Runs:
    """Two ranges of each run: a head that the run before it sees, and a tail that the run after it sees.

    Those two belong to other ranks. The mask's edges never fall, so no run further away sees more.
    """
    first_key_seen, _ = mask.at(runs.starts[1:])
    _, last_stop_seen = mask.at(runs.stops[:-1] - 1)
    head_stop = pad(last_stop_seen, (1, 0)).minimum(runs.stops)
    tail_start = torch.cat([first_key_seen, runs.stops[-1:]]).maximum(head_stop)
    starts = torch.stack([runs.starts, tail_start], dim=1).flatten()
    stops = torch.stack([head_stop, runs.stops], dim=1).flatten()
    return _Runs(starts, stops - starts, runs.owners.repeat_interleave(2), runs.cp)
