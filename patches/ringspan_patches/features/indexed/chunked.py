"""For indexers whose own code makes tensors of tokens x row, besides the scores.

They can prefill a prompt in chunks. So their forward runs on one chunk of this rank's queries at a time, with the
row's gathered keys in place of those that a cache would hold:

    row      . . a b c d e f g h
    chunk                e f          its keys: the row's     its counts: 0 0 0 1 2 3 4 5 6

transformers cannot pack the rows of these models. A packed document counts as a row of its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.comm.collectives import gather_tokens
from ringspan.errors import UnsupportedError
from ringspan.kernels.sparse import NO_KEY
from ringspan.nn.intercept import Arguments, Interceptor, intercept_once
from ringspan_patches.features.indexed.deferred import queries_at_once
from ringspan_patches.features.indexed.indexing import require_stated_boundaries
from ringspan_patches.features.indexed.rows import stretches
from ringspan_patches.model.attention import DecoderRun, RingMask
from ringspan_patches.model.layers import EVERYTHING, Layer
from ringspan_patches.model.registry import is_stock
from ringspan_patches.model.shard import Shard


class ChunkedIndexer(Layer):
    """`select` is the interceptor of such an indexer's forward."""

    may_be_an_island = False

    def __init__(self, select: Interceptor) -> None:
        super().__init__(EVERYTHING - {"tensor parallelism"}, "is an indexer that goes by its heads")
        self._select = select

    def equip(self, module: Any) -> None:
        intercept_once(module, self._select)


class Chunk(NamedTuple):
    queries: slice  # in the shard
    keys: Tensor  # [1, the row's slots, dim]
    counts: Tensor  # [1, 1 + the row's slots up to the last query]
    first_column: int  # of a packed document

    def columns(self, indices: Tensor) -> Tensor:
        return torch.where(indices == NO_KEY, NO_KEY, indices + self.first_column)


def chunks_of(shard: Shard, keys: Tensor, heads: int) -> Iterator[Chunk]:
    """`keys` are this rank's, [local tokens, dim]."""
    batch, slots = shard.batch, shard.slots[: shard.count]
    keys = gather_tokens(keys[: shard.count], shard.places, batch.rows * batch.length, shard.transport)
    starts = torch.arange(batch.rows, device="cpu") * batch.length
    stops = starts + batch.length
    if batch.packed:
        ends = (lengths := torch.tensor(batch.doc_lengths, device="cpu")).cumsum(0)
        starts, stops = batch.slots[ends - lengths], batch.slots[ends - 1] + 1
    rows, counts = torch.searchsorted(starts, slots, right=True) - 1, pad(shard.real.flatten().cumsum(0), (1, 0))
    for queries in stretches(slots, rows, queries_at_once(heads * int((stops - starts).max()), shard.device)):
        row, last = rows[queries.start], int(slots[queries.stop - 1])
        start, stop = int(starts[row]), int(stops[row])
        own_counts = counts[start : last + 2] - counts[start]
        yield Chunk(queries, keys[None, start:stop], own_counts[None], start % batch.length)


def run_of(indexer: nn.Module, arguments: Arguments) -> DecoderRun | None:
    mask = arguments.named["attention_mask"]
    run = mask.owner if isinstance(mask, RingMask) else None
    if run and not is_stock(indexer):
        raise UnsupportedError(
            f"{run.names[indexer]} runs in chunks on the ring, which needs transformers' own forward."
        )
    if isinstance(run, Shard):
        require_stated_boundaries(run, indexer)
    return run


def no_keys(run: DecoderRun, width: int, *heads: int) -> Tensor:
    shape = run.rows, *heads, len(run.columns), width
    return torch.full(shape, NO_KEY, dtype=torch.int32, device=run.columns.device)
