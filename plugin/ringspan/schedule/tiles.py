"""Tiles: the pieces of the attention matrix that a kernel can compute."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Tile(NamedTuple):
    """A rectangle of queries i and keys j, cut down to the band low <= j - i <= high.

    Every query in a tile sees a key, and every key is seen: fused kernels mishandle empty rows.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    low: int
    high: int

    @property
    def cuts_low(self) -> bool:
        return self.low > self.k_start - (self.q_stop - 1)

    @property
    def cuts_high(self) -> bool:
        return self.high < (self.k_stop - 1) - self.q_start

    def crop(self, q_start: int, q_stop: int, k_start: int, k_stop: int) -> Iterator["Tile"]:
        """The part of this tile inside the given ranges, if there is one."""
        k_start, k_stop = max(k_start, self.k_start), min(k_stop, self.k_stop)
        q_start = max(q_start, self.q_start, k_start - self.high)
        q_stop = min(q_stop, self.q_stop, k_stop - self.low)
        k_start, k_stop = max(k_start, q_start + self.low), min(k_stop, q_stop + self.high)
        if q_start < q_stop and k_start < k_stop:
            yield Tile(q_start, q_stop, k_start, k_stop, self.low, self.high)

    def blocks(self, queries: int, keys: int) -> Iterator["Tile"]:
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
    """One stage's tiles. No two share a query."""

    table: Tensor  # [tiles, 6], the fields of Tile
    block: int  # the rank that owns the keys
    calls: dict[Any, Any] = field(default_factory=dict, repr=False)  # what kernels made of them

    def __iter__(self) -> Iterator[Tile]:
        return map(Tile._make, self.table.tolist())

    @property
    def work(self) -> int:
        """How many query-key pairs are inside the bands."""
        q_start, q_stop, k_start, k_stop, low, high = self.table.T
        corners = torch.stack([low - k_start + q_stop - 1, k_stop - 1 - q_start - high])
        return int(((q_stop - q_start) * (k_stop - k_start)).sum() - (corners * (corners + 1) // 2).sum())


def cut_tiles(queries: Tensor, start: Tensor, stop: Tensor, first_block: int = 0) -> list[Tiles]:
    """Cover key intervals with tiles, for several blocks of keys at once.

    `queries` [n] are rising local rows, and `start` and `stop` [blocks, n] what they see in each
    block. A row that is left out must see the same as the listed rows on both sides of it.
    A tile goes on for as long as each edge of the interval keeps one slope: flat or diagonal.
    """
    blocks, n = start.shape
    if n == 0:
        return [Tiles(start.new_zeros(0, 6), first_block + block) for block in range(blocks)]
    start_step, stop_step = start.diff(), stop.diff()
    smooth = (start_step <= 1) & (stop_step <= 1) & (start[:, 1:] < stop[:, :-1])
    smooth &= start[:, :-1] < stop[:, :-1]
    slope = torch.where(smooth, 2 * start_step + stop_step, -1)
    before = pad(slope, (1, 0), value=-1)[:, :-1]
    cut = ~smooth | ((before >= 0) & (slope != before))

    seeing = start < stop
    block, first = (pad(cut, (1, 0), value=True) & seeing).nonzero().T
    last = (pad(cut, (0, 1), value=True) & seeing).nonzero()[:, 1]
    q_start, q_stop = pad(queries + 1, (1, 0))[first], queries[last] + 1
    k_start, k_stop = start[block, first], stop[block, last]
    low = torch.where(start[block, last] > k_start, k_start - q_start, k_start - (q_stop - 1))
    high = torch.where(stop[block, first] < k_stop, k_stop - q_stop, (k_stop - 1) - q_start)
    table = torch.stack([q_start, q_stop, k_start, k_stop, low, high], dim=1)
    parts = table.split(block.bincount(minlength=blocks).tolist())
    return [Tiles(part, number) for number, part in enumerate(parts, first_block)]
