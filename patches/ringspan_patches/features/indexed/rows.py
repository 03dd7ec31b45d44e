"""Each row as the plain indexer sees it, and this rank's queries in it.

`topk` breaks ties by where they stand among all its candidates, and a ReLU makes many scores tie at zero. So a query's
scores must reach it in a row that is the plain model's to the last place, although most of that row is hidden.

transformers describes that row by *counts*: for each column, the real tokens up to it. A packed document begins a new
group of candidates, and leaves at least one place free before it. With groups of two:

    tokens        .  a  a  a  b  b  b
    counts     0  0  1  2  3  5  6  7
    candidates    [a a] [a -] [b b] [b -]
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.sparse import NO_KEY
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.shard import Shard


class QueryTile(NamedTuple):
    """Queries in consecutive columns of one row."""

    row: int
    queries: slice  # in the shard
    counts: Tensor  # the row's, up to the last of these queries
    seen: slice  # the candidates that any of them may select


class Rows:
    def __init__(self, shard: Shard, group_size: int) -> None:
        batch, self._group_size = shard.batch, group_size
        self._length, self._slots = batch.length, shard.slots[: shard.count]
        lengths = torch.tensor(batch.doc_lengths, device="cpu")
        first_slots = batch.slots[lengths.cumsum(0) - lengths]
        row, column = first_slots // batch.length, first_slots % batch.length

        steps = batch.real.long()
        follows = row[1:] == row[:-1]  # for each document but the first: whether one is before it in its row
        steps[row[1:], column[1:]] += follows * (group_size - lengths[:-1] % group_size)
        counts = steps.cumsum(1)
        document = torch.searchsorted(first_slots, self._slots, right=True) - 1
        self._first_seen = (counts[row, column] - 1)[document] // group_size  # [local tokens]
        self._last_counts = counts.flatten()[self._slots]

        on_device = to_device(pad(counts, (1, 0)), shard.device)
        free_places = (row[1:][follows].bincount(minlength=batch.rows) * group_size).tolist()
        self.counts = list(map(_with_room, on_device, free_places))

    def tiles(self, size: int) -> Iterator[QueryTile]:
        """Of at most `size` queries."""
        for queries in stretches(self._slots, self._slots // self._length, size):
            first, last = queries.start, queries.stop - 1
            row, last_column = divmod(int(self._slots[last]), self._length)
            counts = self.counts[row]
            counts = counts[..., : counts.shape[-1] - (self._length - 1 - last_column)]
            seen = slice(int(self._first_seen[first]), int(self._last_counts[last]) // self._group_size)
            yield QueryTile(row, queries, counts, seen)


def stretches(places: Tensor, rows: Tensor, size: int) -> Iterator[slice]:
    """Of at most `size` tokens, whose places are consecutive and in one row. Both tensors are [local tokens]."""
    goes_on = (places.diff() == 1) & (rows.diff() == 0)
    edges = pad(~goes_on, (1, 1), value=True).nonzero()[:, 0].tolist() if len(places) else []
    for first, stop in pairwise(edges):
        yield from (slice(start, min(start + size, stop)) for start in range(first, stop, size))


def unpadded_counts(rows: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(length + 1, device=device).expand(rows, -1)


def _with_room(counts: Tensor, free_places: int) -> Tensor:
    """transformers tells a packed row by its single axis, and its free places by negative counts in front."""
    return torch.cat([torch.arange(-free_places, 0, device=counts.device), counts]) if free_places else counts[None]


def as_tokens(columns: Tensor, shard: Shard) -> Tensor:
    """From the selected keys' columns in their rows, [local tokens, budget], to their numbers in the layout."""
    columns, batch = columns[: shard.count], shard.batch
    if batch.rows == 1 and not batch.padded:
        return columns
    first_slots = to_device((shard.slots[: shard.count, None] // batch.length * batch.length).int(), shard.device)
    numbers = shard.real.flatten().cumsum(0, dtype=torch.int32) - 1
    return numbers[first_slots + columns].masked_fill_(columns == NO_KEY, NO_KEY)
