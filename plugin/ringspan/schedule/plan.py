"""The schedule as data: what one rank exchanges and computes, stage by stage."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.options import Route
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Rows
from ringspan.schedule.tiles import Tiles, cut_tiles


@dataclass(frozen=True)
class Transfer:
    """One message to `target`, and one of `incoming` rows from `source`."""

    target: int
    source: int
    incoming: int
    # The rank's own rows: those to send (K/V), or those to add the arrival to (gradients).
    # None for a relay: pass on the block in hand, or add the arrival to the next block's gradient.
    own: Rows | None


@dataclass(frozen=True)
class Stage:
    fetch: Transfer  # brings the block of K/V that the tiles index
    tiles: Tiles
    give_back: Transfer  # in the backward, takes that block's gradient towards its owner


@dataclass(frozen=True)
class Plan:
    local: Tiles
    stages: list[Stage]  # stage t works on the keys of rank p - 1 - t
    relayed: bool


def make_plan(layout: Layout, mask: Mask, rank: int, route: Route = "direct") -> Plan:
    runs = _Runs(layout.starts, layout.sizes, layout.owners, layout.cp)
    mine = layout.indices(rank)
    local_start, local_stop = (torch.searchsorted(mine, edge[mine])[None] for edge in (mask.start, mask.stop))
    (local,) = cut_tiles(torch.arange(len(mine), device="cpu"), local_start, local_stop, first_block=rank)
    relayed = route == "neighbour"
    return Plan(local, (_relayed if relayed else _direct)(runs, mask, rank, mine), relayed)


class _Runs:
    """Ranges of the row, each with an owner, in the row's order."""

    def __init__(self, starts: Tensor, sizes: Tensor, owners: Tensor, cp: int) -> None:
        self.starts, self.sizes, self.owners, self.cp = starts, sizes, owners, cp
        self.stops = starts + sizes
        self.by_owner = owners.argsort(stable=True)
        # Lay the ranks' copies of the row end to end, so that one sorted search serves them all.
        self._stops = ((owners << 32) + self.stops)[self.by_owner]
        self._starts = pad(self._stops - sizes[self.by_owner], (0, 1), value=cp << 32)
        self._totals = pad(sizes[self.by_owner].cumsum(0), (1, 0))

    def held_before(self, owner: Tensor | int, token: Tensor) -> Tensor:
        """How many tokens before `token` are in `owner`'s runs: its local row, had it that token."""
        origin = torch.as_tensor(owner, device="cpu") << 32
        return self._count(origin + token) - self._count(origin)

    def _count(self, place: Tensor) -> Tensor:
        run = torch.searchsorted(self._stops, place, right=True)
        return self._totals[run] + (place - self._starts[run]).clamp_(min=0)


def _direct(runs: _Runs, mask: Mask, rank: int, mine: Tensor) -> list[Stage]:
    """Each owner sends a rank just the keys that it sees, and gets their gradients straight back."""
    queries, start, stop = _remote_intervals(runs, runs, mask, rank, mine)
    unseen = (start - pad(stop, (1, 0))[:, :-1]).clamp_(min=0).cumsum(1)
    start, stop = start - unseen, stop - unseen
    tiles, incoming = cut_tiles(queries, start, stop), stop[:, -1:].sum(1).tolist()

    # What every run sees of this rank's keys, less what an earlier run of its owner already asked for.
    readers = runs.owners[runs.by_owner]
    first = runs.held_before(rank, mask.start[runs.starts])[runs.by_owner]
    last = runs.held_before(rank, mask.stop[runs.stops - 1])[runs.by_owner]
    first = first.maximum(pad(last[:-1] * (readers.diff() == 0), (1, 0)))
    counts = readers.bincount(minlength=runs.cp).tolist()
    wanted = list(map(Rows, first.split(counts), (last - first).split(counts)))

    stages = []
    for step in range(1, runs.cp):
        owner, reader = (rank - step) % runs.cp, (rank + step) % runs.cp
        fetch = Transfer(reader, owner, incoming[owner], wanted[reader])
        give_back = Transfer(owner, reader, len(wanted[reader]), wanted[reader])
        stages.append(Stage(fetch, tiles[owner], give_back))
    return stages


def _relayed(runs: _Runs, mask: Mask, rank: int, mine: Tensor) -> list[Stage]:
    """Keys that any other rank sees go round from p to p + 1, and their gradients follow them home."""
    # The runs on either side belong to other ranks, and see a head and a tail of this one.
    head_stop = pad(mask.stop[runs.stops[:-1] - 1], (1, 0)).minimum(runs.stops)
    tail_start = torch.cat([mask.start[runs.starts[1:]], runs.stops[-1:]]).maximum(head_stop)
    starts = torch.stack([runs.starts, tail_start], dim=1).flatten()
    sizes = torch.stack([head_stop, runs.stops], dim=1).flatten() - starts
    shared = _Runs(starts, sizes, runs.owners.repeat_interleave(2), runs.cp)

    tiles = cut_tiles(*_remote_intervals(runs, shared, mask, rank, mine))
    counts = sizes.new_zeros(runs.cp).index_add_(0, shared.owners, sizes).tolist()
    own = Rows(runs.held_before(rank, starts[shared.owners == rank]), sizes[shared.owners == rank])
    ahead, behind = (rank + 1) % runs.cp, (rank - 1) % runs.cp
    stages = []
    for step in range(1, runs.cp):
        owner = (rank - step) % runs.cp
        fetch = Transfer(ahead, behind, counts[owner], own if step == 1 else None)
        give_back = Transfer(ahead, behind, counts[owner - 1], own if step == runs.cp - 1 else None)
        stages.append(Stage(fetch, tiles[owner], give_back))
    return stages


def _remote_intervals(runs: _Runs, keys: _Runs, mask: Mask, rank: int, mine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Local queries [n], and the interval of each rank's `keys` that they see, twice [cp, n].

    No other rank has a key inside the query's own run, so most neighbours see the same remote
    keys. Listing only the ends of such stretches makes a plan cost runs, not tokens.
    """
    run = (runs.owners == rank).nonzero()[:, 0]
    run = run.repeat_interleave(runs.sizes[run])
    start, stop = mask.start[mine].minimum(runs.starts[run]), mask.stop[mine].maximum(runs.stops[run])
    changes = (start.diff() != 0) | (stop.diff() != 0)
    listed = pad(changes, (1, 0), value=True) | pad(changes, (0, 1), value=True)
    queries = listed[: len(mine)].nonzero()[:, 0]
    ranks = torch.arange(runs.cp, device="cpu")[:, None]
    return queries, keys.held_before(ranks, start[queries]), keys.held_before(ranks, stop[queries])
