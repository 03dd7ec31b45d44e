"""Two indexers whose own code makes tensors of tokens x row, besides the scores: MiniMax-M3's and Kolibri's.

Both can prefill a prompt in chunks. So their forward runs on one chunk of this rank's queries at a time, with the
row's gathered keys in place of those that a cache would hold:

    row      . . a b c d e f g h
    chunk                e f          its keys: the row's     its counts: 0 0 0 1 2 3 4 5 6

transformers cannot pack the rows of these models. A packed document counts as a row of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.comm.collectives import gather_tokens
from ringspan.errors import UnsupportedError
from ringspan.kernels.sparse import NO_KEY
from ringspan.nn.intercept import Arguments, Method, plain_method, swapped
from ringspan_patches.features.indexed.deferred import queries_at_once
from ringspan_patches.features.indexed.indexing import require_stated_boundaries, show_the_probe
from ringspan_patches.features.indexed.rows import stretches, unpadded_counts
from ringspan_patches.model.attention import DecoderRun, RingMask
from ringspan_patches.model.provenance import TRANSFORMERS, written_by
from ringspan_patches.model.shard import Shard

_EAGER = SimpleNamespace(_attn_implementation="eager")  # for which MiniMax's indexer also lists the blocks' keys


class _Chunk(NamedTuple):
    queries: slice  # in the shard
    keys: Tensor  # [1, the row's slots, dim]
    counts: Tensor  # [1, 1 + the row's slots up to the last query]
    first_column: int  # of a packed document

    def columns(self, indices: Tensor) -> Tensor:
        return torch.where(indices == NO_KEY, NO_KEY, indices + self.first_column)


def _chunks(shard: Shard, keys: Tensor, heads: int) -> Iterator[_Chunk]:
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
        yield _Chunk(queries, keys[None, start:stop], own_counts[None], start % batch.length)


def interceptor_for(indexer: object) -> Callable[..., Any] | None:
    if hasattr(indexer, "topk_blocks"):
        return _select_blocks
    return _select_from_a_pool if hasattr(indexer, "pool_size") else None


def _run_of(indexer: nn.Module, arguments: Arguments) -> DecoderRun | None:
    mask = arguments.named["attention_mask"]
    run = mask.owner if isinstance(mask, RingMask) else None
    if run and not written_by(plain_method(indexer), TRANSFORMERS):
        raise UnsupportedError(
            f"{run.names[indexer]} runs in chunks on the ring, which needs transformers' own forward."
        )
    if isinstance(run, Shard):
        require_stated_boundaries(run, indexer)
    return run


def _no_keys(run: DecoderRun, width: int, *heads: int) -> Tensor:
    shape = run.rows, *heads, len(run.columns), width
    return torch.full(shape, NO_KEY, dtype=torch.int32, device=run.columns.device)


@torch.no_grad()
def _select_blocks(indexer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """MiniMax-M3's, for each K/V head: the blocks [rows, heads, tokens, budget], and their keys' columns."""
    arguments = Arguments(indexer, args, kwargs)
    if (run := _run_of(indexer, arguments)) is None:
        return forward(*args, **kwargs)
    tape = _Tape(indexer, partial(arguments.call, forward), run)
    blocks, columns = (_no_keys(run, indexer.topk_blocks * size, indexer.num_heads) for size in (1, indexer.block_size))
    if not isinstance(run, Shard):
        return blocks, columns

    def in_chunks() -> tuple[Tensor, Tensor]:
        for chunk in _chunks(run, tape.keys[0], indexer.num_heads):
            rotation = tuple(x[:, chunk.queries] for x in arguments.named["position_embeddings"])
            hidden = arguments.named["hidden_states"][:, chunk.queries]
            best, keys = tape.replay(chunk, hidden_states=hidden, position_embeddings=rotation)
            blocks[:, :, chunk.queries, : best.shape[3]] = best
            columns[:, :, chunk.queries, : keys.shape[3]] = chunk.columns(keys)
        return blocks, columns

    return run.attention.kept_or(indexer, in_chunks)


class _Tape:
    """The indexer's modules run once, on all local tokens, because ZeRO-3 needs the same calls on every rank.

    Their results are played back to the chunks. The tape is also the indexer's cache.
    """

    keys: Tensor  # [rows, local tokens, dim]

    def __init__(self, indexer: nn.Module, call: Method, run: DecoderRun) -> None:
        self._indexer, self._call, self._children = indexer, call, dict(indexer.named_children())
        self._results: dict[str, Tensor] = {}
        self._chunk: _Chunk | None = None
        self._run(self._record, attention_mask=unpadded_counts(run.rows, len(run.columns), run.columns.device))
        show_the_probe(run, *self._results.values())

    def replay(self, chunk: _Chunk, **inputs: Any) -> Any:
        self._chunk = chunk
        return self._run(lambda name, _: self._results[name][:, chunk.queries], attention_mask=chunk.counts, **inputs)

    def update_compressed_states(self, keys: Tensor, *_: Any) -> Tensor:
        if self._chunk:
            return self._chunk.keys
        self.keys = keys
        return keys[:, :1]

    def _record(self, name: str, x: Tensor) -> Tensor:
        self._results[name] = self._children[name](x)
        return self._results[name]

    def _run(self, child: Callable[[str, Tensor], Tensor], **inputs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(swapped(self._indexer, "config", _EAGER))
            for name in self._children:
                stack.enter_context(swapped(self._indexer, name, partial(child, name)))
            return self._call(cache=self, **inputs)


@torch.no_grad()
def _select_from_a_pool(indexer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Kolibri's: the columns, and the *pool* of groups from which the next layers select. Here that is a list too."""
    arguments = Arguments(indexer, args, kwargs)
    if (run := _run_of(indexer, arguments)) is None:
        return forward(*args, **kwargs)
    q, k, pool = (arguments.named.get(name) for name in ("query_states", "key_states", "index_pool"))
    assert q is not None and k is not None
    columns = _no_keys(run, indexer.topk + indexer.num_sink_tokens + indexer.num_local_tokens)
    if not isinstance(run, Shard):
        return columns, None
    if run.batch.padded_inside or not run.batch.real[:, -1].all():
        raise UnsupportedError(f"{run.names[indexer]} takes all padding to be in front of a row. Pad on the left.")

    def in_chunks() -> tuple[Tensor, ...]:
        new_pool = _no_keys(run, indexer.pool_size // indexer.compression * indexer.is_pool_source)
        for chunk in _chunks(run, k[0, 0], indexer.num_heads):
            keys = chunk.keys[:, None, : chunk.counts.shape[1] - 1]
            has_pool = keys.shape[2] > max(indexer.pool_size, columns.shape[2])  # or it would hold every group
            groups = -(-keys.shape[2] // indexer.compression)
            mask = _as_mask(pool[:, chunk.queries], groups) if has_pool and pool is not None else None
            best, mask = forward(q[:, :, chunk.queries], keys, chunk.counts, mask)
            columns[:, chunk.queries, : best.shape[2]] = chunk.columns(best)
            if has_pool and indexer.is_pool_source:
                is_in_pool, listed = mask.byte().topk(new_pool.shape[2])
                new_pool[:, chunk.queries] = listed.masked_fill_(is_in_pool == 0, NO_KEY)
        return columns, new_pool

    selected, new_pool = run.attention.kept_or(indexer, in_chunks)
    return selected, new_pool if indexer.is_pool_source else pool


def _as_mask(listed: Tensor, length: int) -> Tensor:
    mask = listed.new_zeros(*listed.shape[:2], length + 1, dtype=torch.bool)
    return mask.scatter_(2, listed.long() % (length + 1), True)[..., :length]  # `NO_KEY` marks the spare column
