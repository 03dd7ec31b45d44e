"""One call of an indexer. transformers' indexers all take the same three steps, each through a function or the cache:

    prepare    put the narrow keys in their row, or in groups      here: gather them first
    update     let the cache add the earlier keys                  here: hand back a `Deferred`
    select     take the best scores that a query may see           here: work the scores out, a tile at a time

An `Indexing` is given to the indexer both as its mask and as its cache, and so is there at each step.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.comm.collectives import gather_tokens
from ringspan.errors import UnsupportedError
from ringspan.kernels.sparse import NO_KEY
from ringspan_patches.features.indexed.deferred import Deferred, queries_at_once
from ringspan_patches.features.indexed.rows import Rows, unpadded_counts
from ringspan_patches.model.attention import DecoderRun
from ringspan_patches.model.probe.trial import Trial
from ringspan_patches.model.shard import Shard

Plain = Callable[..., Any]  # transformers' own function for a step


def require_stated_boundaries(shard: Shard, module: nn.Module) -> None:
    """Other masks of the same model may well go by the positions."""
    if shard.batch.packed_by_positions_alone:
        raise UnsupportedError(
            f"position_ids mark packed documents, but in one process {shard.names[module]} would let them see each "
            "other. Pass cu_seq_lens_q to keep them apart."
        )


def show_the_probe(run: DecoderRun, *by_token: Tensor) -> None:
    """Like q, k and v, they must not depend on other tokens."""
    if isinstance(run, Trial):
        run.results += [run.measure(x[0].flatten(1)) for x in by_token]


class Indexing:
    """This one goes through the motions, sends nothing and selects nothing: for a trial, and for a recompute."""

    def __init__(self, name: str, run: DecoderRun) -> None:
        self.name, self.run = name, run
        self._queries = torch.Size([run.rows, len(run.columns)])

    def prepare(self, plain: Plain, states: Tensor, **settings: Any) -> Any:
        """`states` are [rows, tokens, dim]. The result is the candidates, alone or with the cache's `tail`."""
        show_the_probe(self.run, states)
        return plain(states, unpadded_counts(len(states), states.shape[1], states.device), **settings)

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        """No tokens came before this call."""

    def update_compressed_states(self, keys: Tensor, *_: Any, **__: Any) -> Deferred:
        return Deferred(self.name, keys, self._queries)

    def select(self, plain: Plain, scores: Deferred, budget: int, **settings: Any) -> Tensor:
        """[rows, tokens, about `budget`]: the selected keys' columns in their row."""
        if not settings.get("include_tail", True) and settings["group_size"] > 1:
            raise UnsupportedError(
                f"{self.name} selects no key for a document's first tokens, and what they then attend to depends on "
                "the kernel. Set index_kpool_always_select_tail=True."
            )
        show_the_probe(self.run, *scores.operands())
        return torch.zeros(*self._queries, 1, dtype=torch.int32, device=scores.keys.device)


class ShardIndexing(Indexing):
    """The candidates of all rows lie end to end, as this rank's queries do."""

    run: Shard

    def prepare(self, plain: Plain, states: Tensor, **settings: Any) -> Any:
        shard, batch = self.run, self.run.batch
        self._rows = shard.once(Rows, settings.get("group_size", 1))
        whole = gather_tokens(states[0, : shard.count], shard.places, batch.rows * batch.length, shard.transport)
        rows = zip(whole.view(batch.rows, 1, batch.length, -1), self._rows.counts, strict=True)
        by_row = [plain(row, counts, **settings) for row, counts in rows]
        has_tail = isinstance(by_row[0], tuple)
        candidates = [each[0] if has_tail else each for each in by_row]
        self._widths = [x.shape[1] for x in candidates]
        return (torch.cat(candidates, dim=1), None) if has_tail else torch.cat(candidates, dim=1)

    def select(self, plain: Plain, scores: Deferred, budget: int, **settings: Any) -> Tensor:
        longest = budget + settings.get("group_size", 1) - 1  # a query may also see its own, unfinished group
        selected = scores.keys.new_full((*self._queries, longest), NO_KEY, dtype=torch.int32)
        first_candidates = [0, *accumulate(self._widths)]
        for tile in self._rows.tiles(queries_at_once(max(self._widths), scores.keys.device)):
            row = scores.in_a_row(tile.queries, tile.seen, first_candidates[tile.row], self._widths[tile.row])
            columns = plain(row, tile.counts, budget, **settings)
            selected[:, tile.queries, : columns.shape[2]] = columns
        return selected
