"""MiniMax-M3, whose indexer selects blocks of keys for each K/V head."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.nn.intercept import Arguments, Method, swapped
from ringspan_patches.features.indexed.chunked import Chunk, ChunkedIndexer, chunks_of, no_keys, run_of
from ringspan_patches.features.indexed.indexing import show_the_probe
from ringspan_patches.features.indexed.rows import unpadded_counts
from ringspan_patches.model.attention import DecoderRun
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.shard import Shard

_EAGER = SimpleNamespace(_attn_implementation="eager")  # for which the indexer also lists the blocks' keys


@torch.no_grad()
def _select_blocks(indexer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """For each K/V head: the blocks [rows, heads, tokens, budget], and their keys' columns."""
    arguments = Arguments(indexer, args, kwargs)
    if (run := run_of(indexer, arguments)) is None:
        return forward(*args, **kwargs)
    tape = _Tape(indexer, partial(arguments.call, forward), run)
    blocks, columns = (no_keys(run, indexer.topk_blocks * size, indexer.num_heads) for size in (1, indexer.block_size))
    if not isinstance(run, Shard):
        return blocks, columns

    def in_chunks() -> tuple[Tensor, Tensor]:
        for chunk in chunks_of(run, tape.keys[0], indexer.num_heads):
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
        self._chunk: Chunk | None = None
        self._run(self._record, attention_mask=unpadded_counts(run.rows, len(run.columns), run.columns.device))
        show_the_probe(run, *self._results.values())

    def replay(self, chunk: Chunk, **inputs: Any) -> Any:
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


register_family(
    Family(
        model_types=["minimax_m3_vl_text"],
        layers={"MiniMaxM3.*Indexer": ChunkedIndexer(_select_blocks)},
        tiny_config={"index_n_heads": 2},  # one for each K/V head
    )
)
