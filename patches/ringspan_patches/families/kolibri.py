"""Kolibri 1.1, whose first indexer also picks a pool of groups from which later layers select."""

from typing import Any

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.kernels.sparse import NO_KEY
from ringspan.nn.intercept import Arguments, Method
from ringspan_patches.features.indexed.chunked import ChunkedIndexer, chunks_of, no_keys, run_of
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.shard import Shard


@torch.no_grad()
def _select_from_a_pool(indexer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The selected keys' columns, and the pool. Here that is a list too, and not a mask."""
    arguments = Arguments(indexer, args, kwargs)
    if (run := run_of(indexer, arguments)) is None:
        return forward(*args, **kwargs)
    q, k, pool = (arguments.named.get(name) for name in ("query_states", "key_states", "index_pool"))
    assert q is not None and k is not None
    columns = no_keys(run, indexer.topk + indexer.num_sink_tokens + indexer.num_local_tokens)
    if not isinstance(run, Shard):
        return columns, None
    if run.batch.padded_inside or not run.batch.real[:, -1].all():
        raise UnsupportedError(f"{run.names[indexer]} supports only left padding. Pad on the left.")

    def in_chunks() -> tuple[Tensor, ...]:
        new_pool = no_keys(run, indexer.pool_size // indexer.compression * indexer.is_pool_source)
        for chunk in chunks_of(run, k[0, 0], indexer.num_heads):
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


register_family(
    Family(
        model_types=["kolibri1_1"],
        layers={"Kolibri.*Indexer": ChunkedIndexer(_select_from_a_pool)},
        tiny_config={
            **{"num_hidden_layers": 3, "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"]},
            **{"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 2},
            **{"index_pool_size": 16, "index_compression": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
        },
    )
)
