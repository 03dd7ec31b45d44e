"""Tiles: the pieces of the attention matrix that a kernel can compute.

A *tile* is a rectangle of queries and keys, of which a diagonal may cut off the upper right corner
(a causal mask) and another the lower left one (a window). One causal document with a window of 3,
and a second one, make three tiles:

    key       0 1 2 3 4 5 6 7       queries  keys    cut by
    query 0   a . . . . . . .
          1   a a . . . . . .    a  0 to 2   0 to 2  the high diagonal
          2   a a a . . . . .
          3   . b b b . . . .
          4   . . b b b . . .    b  3 to 5   1 to 5  both diagonals
          5   . . . b b b . .
          6   . . . . . . c .    c  6 to 7   6 to 7  the high diagonal
          7   . . . . . . c c

Queries are numbered within this rank's shard, and keys within the block of K/V that it has in hand.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

_NO_SLOPE = -1
Count = TypeVar("Count", int, Tensor)


class Tile(NamedTuple):
    """A rectangle of queries i and keys j, cut down to the band low <= j - i <= high.

    Every query in a tile sees a key, and every key is seen: fused kernels mishandle a query without keys.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    low: int
    high: int

    @property
    def query_count(self) -> int:
        return self.q_stop - self.q_start

    @property
    def key_count(self) -> int:
        return self.k_stop - self.k_start

    @property
    def cuts_low(self) -> bool:
        """Whether the last query misses the first key, as under a window."""
        return self.low > self.k_start - (self.q_stop - 1)

    @property
    def cuts_high(self) -> bool:
        """Whether the first query misses the last key, as under a causal mask."""
        return self.high < (self.k_stop - 1) - self.q_start

    @property
    def work(self) -> int:
        """How many query-key pairs are inside the band."""
        return count_pairs(*self)

    def crop(self, q_start: int, q_stop: int, k_start: int, k_stop: int) -> Iterator["Tile"]:
        """The part of this tile inside the given ranges, if there is one."""
        k_start, k_stop = max(k_start, self.k_start), min(k_stop, self.k_stop)
        # Keep the queries that see one of those keys, and then the keys that one of those queries sees.
        q_start = max(q_start, self.q_start, k_start - self.high)
        q_stop = min(q_stop, self.q_stop, k_stop - self.low)
        k_start, k_stop = max(k_start, q_start + self.low), min(k_stop, q_stop + self.high)
        if q_start < q_stop and k_start < k_stop:
            yield Tile(q_start, q_stop, k_start, k_stop, self.low, self.high)

    def split(self, queries: int, keys: int) -> Iterator["Tile"]:
        """This tile in pieces of at most `queries` x `keys`."""
        for q in range(self.q_start, self.q_stop, queries):
            for strip in self.crop(q, q + queries, self.k_start, self.k_stop):
                for k in range(strip.k_start, strip.k_stop, keys):
                    yield from strip.crop(q, q + queries, k, k + keys)

    def hidden(self, device: torch.device) -> Tensor:
        """[queries, keys], true outside the band."""
        i = torch.arange(self.q_start, self.q_stop, device=device)[:, None]
        j = torch.arange(self.k_start, self.k_stop, device=device)
        return (j < i + self.low) | (j > i + self.high)


@dataclass(frozen=True, eq=False)
class Tiles:
    """The tiles of this rank's queries against one block of keys, in the queries' order.

    Queries that see a shared prefix have several tiles. The table then goes through the queries once for each.
    """

    table: Tensor  # [tiles, 6], the fields of Tile
    leaves_room: bool = False  # transfers run beside these tiles, and need a part of the device
    is_irregular: bool = False  # a mask_mod may hide any of their pairs, and a score_mod change any
    # The kernels' launches, kept for the next layer.
    calls: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, tiles: Iterable[Tile], leaves_room: bool = False) -> "Tiles":
        return cls(torch.tensor(list(tiles), dtype=torch.int64, device="cpu").view(-1, 6), leaves_room)

    def __iter__(self) -> Iterator[Tile]:
        return map(Tile._make, self.table.tolist())

    @property
    def work(self) -> int:
        """How many query-key pairs are inside the bands."""
        return int(count_pairs(*self.table.T).sum())

    @property
    def query_stop(self) -> int:
        return int(self.table[:, 1].max()) if len(self.table) else 0

    @cached_property
    def key_stop(self) -> int:
        return int(self.table[:, 3].max()) if len(self.table) else 0

    def queries_with_work(self, work: int) -> int:
        """How many queries, from the first on, have this much work."""
        for tile in self:
            if work <= tile.work:
                return tile.q_start + bisect_left(range(tile.query_count), work, key=partial(_work_of_first, tile))
            work -= tile.work
        return self.query_stop

    def of_queries(self, start: int, stop: int) -> "Tiles":
        parts = (part for tile in self for part in tile.crop(start, stop, tile.k_start, tile.k_stop))
        return replace(self, table=Tiles.of(parts).table)

    def of_keys(self, start: int, stop: int) -> "Tiles":
        # Queries that see past `stop` get a tile of their own, so that a high diagonal still ends in its tile's
        # last corner, as FlashAttention needs.
        parts = (
            part
            for tile in self
            for bend in [stop - tile.high if tile.cuts_high and stop < tile.k_stop else tile.q_stop]
            for queries in ((tile.q_start, bend), (bend, tile.q_stop))
            for part in tile.crop(*queries, start, stop)
        )
        return replace(self, table=Tiles.of(parts).table)

    def at_most(self, side: int) -> list["Tiles"]:
        """The same work in parts that a kernel takes: no query twice, and in a square of at most `side` tokens."""
        if not len(self.table):
            return [self]
        parts, span = self._sweeps(), int(self.table[:, :4].max())
        if span <= side:
            return parts
        strips = [part.of_queries(start, start + side) for part in parts for start in range(0, span, side)]
        return [strip.of_keys(start, start + side) for strip in strips for start in range(0, span, side)]

    def _sweeps(self) -> list["Tiles"]:
        restarts = ((self.table[1:, 0] < self.table[:-1, 1]).nonzero()[:, 0] + 1).tolist()
        edges = pairwise([0, *restarts, len(self.table)])
        return [replace(self, table=self.table[first:stop]) for first, stop in edges]

    def shifted(self, keys: int) -> "Tiles":
        """For a block in which the same keys lie this much further on."""
        return replace(self, table=self.table + self.table.new_tensor([0, 0, keys, keys, keys, keys]))

    def joined(self, following: "Tiles") -> list["Tiles"]:
        """One wide rectangle if both are full rectangles that lie side by side. Otherwise both as they are."""
        if len(self.table) == len(following.table) == 1:
            (left,), (right,) = self, following
            touch = (left.q_start, left.q_stop, left.k_stop) == (right.q_start, right.q_stop, right.k_start)
            if touch and not any(tile.cuts_low or tile.cuts_high for tile in (left, right)):
                return [Tiles.of([left._replace(k_stop=right.k_stop, high=right.high)], self.leaves_room)]
        return [self, following]


def count_pairs(q_start: Count, q_stop: Count, k_start: Count, k_stop: Count, low: Count, high: Count) -> Count:
    """The rectangle, less the two triangles that the diagonals cut off."""
    pairs = (q_stop - q_start) * (k_stop - k_start)
    for side in low - k_start + q_stop - 1, k_stop - 1 - q_start - high:
        pairs = pairs - (side > 0) * side * (side + 1) // 2
    return pairs


def _work_of_first(tile: Tile, queries: int) -> int:
    return sum(part.work for part in tile.crop(tile.q_start, tile.q_start + queries, tile.k_start, tile.k_stop))


def cut_tiles(queries: Tensor, start: Tensor, stop: Tensor) -> list[Tiles]:
    """Cover the queries' key intervals with tiles, for the blocks of several ranks at once.

    `queries` [listed] are rising local queries, and `start` and `stop` [blocks, listed] what they see in each block.
    Queries may be left out where both edges go straight on as they did between the two listed queries before.
    """
    blocks, listed = start.shape
    if listed == 0:
        return [Tiles.of([])] * blocks
    cuts, sees_keys = _cuts_between(queries, start, stop), start < stop
    opens_tile = pad(cuts, (1, 0), value=True) & sees_keys
    closes_tile = pad(cuts, (0, 1), value=True) & sees_keys
    block, first = opens_tile.nonzero().T  # each [tiles]
    last = closes_tile.nonzero()[:, 1]

    q_start, q_stop = queries[first], queries[last] + 1
    k_start, k_stop = start[block, first], stop[block, last]
    # An edge that moves is a diagonal. For one that does not, the band reaches the rectangle's corner.
    start_moves, stop_moves = start[block, last] > k_start, stop[block, first] < k_stop
    low = torch.where(start_moves, k_start - q_start, k_start - (q_stop - 1))
    high = torch.where(stop_moves, k_stop - q_stop, (k_stop - 1) - q_start)

    table = torch.stack([q_start, q_stop, k_start, k_stop, low, high], dim=1)
    return list(map(Tiles, table.split(block.bincount(minlength=blocks).tolist())))


def _cuts_between(queries: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """[blocks, listed - 1]: true between two listed queries that cannot be in one tile.

    A tile goes on for as long as each edge of the interval keeps one slope: flat or diagonal.
    """
    distance = queries.diff()
    start_slope, stop_slope = start.diff() // distance, stop.diff() // distance
    share_a_key = (start[:, 1:] < stop[:, :-1]) | (distance > 1)
    flat_or_diagonal = (start_slope | stop_slope) >> 1 == 0
    may_join = flat_or_diagonal & share_a_key & (start[:, :-1] < stop[:, :-1]) & (start[:, 1:] < stop[:, 1:])
    slopes = torch.where(may_join, 2 * start_slope + stop_slope, _NO_SLOPE)  # both, as the bits of one number
    previous_slopes = pad(slopes, (1, 0), value=_NO_SLOPE)[:, :-1]
    bends = (previous_slopes != _NO_SLOPE) & (slopes != previous_slopes)
    return ~may_join | bends
