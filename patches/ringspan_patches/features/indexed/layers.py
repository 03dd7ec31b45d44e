"""Finding indexers, and the attention layers that use their selections, and putting both on the ring."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from ringspan.nn.intercept import Arguments, Method, intercept_once
from ringspan_patches.features.indexed.chunked import ChunkedIndexer
from ringspan_patches.features.indexed.indexing import Indexing, ShardIndexing, require_stated_boundaries
from ringspan_patches.features.indexed.selecting import Selecting
from ringspan_patches.model.attention import NAME, RingMask, make_mask
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.layers import CustomAttention, give_kind, kind_of
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.stand_ins import handing_over, modelling_files, stand_in

_PREPARE = "prepare_indexer_keys", "prepare_compression_groups"
_SELECT = "select_indexer_tokens", "select_compression_indices"
_MAKE_MASK, _APPLY_SELECTION = "create_compression_mask", "build_attention_mask_from_topk"

_layer_mask: ContextVar[RingMask | None] = ContextVar("ringspan_indexed_layer", default=None)


class IndexedAttention(Feature):
    """Finds the layers that select their keys with transformers' shared functions."""

    def equip(self, modules: list[nn.Module]) -> None:
        layer: Any
        for layer in filter(_selects_keys, modules):
            files = (file for file in modelling_files(layer) if {_MAKE_MASK, _APPLY_SELECTION} <= file.keys())
            file, indexer = next(files, {}), layer.indexer
            takes_the_usual_steps = bool(file.keys() & _PREPARE)
            if takes_the_usual_steps or (file and indexer and isinstance(find_kind(indexer), ChunkedIndexer)):
                _put_stand_ins_into(file)
                give_kind(layer, _INDEXED)
            if takes_the_usual_steps and indexer:
                intercept_once(indexer, _indexer_forward)


def _selects_keys(layer: nn.Module) -> bool:
    """With an indexer of its own, or by an earlier layer's selection."""
    if "indexer" not in vars(layer):  # torch keeps modules elsewhere, and None here
        return "indexer" in layer._modules
    forwards = (cls.forward for cls in type(layer).__mro__ if issubclass(cls, nn.Module))  # a subclass's may take *args
    return any("prev_topk_indices" in inspect.signature(forward).parameters for forward in forwards)


class _Indexed(CustomAttention):
    def equip(self, module: Any) -> None:
        intercept_once(module, _keeping_the_mask)


_INDEXED = _Indexed("selects its keys with an indexer")


def is_indexed(layer: nn.Module) -> bool:
    return isinstance(kind_of(layer), _Indexed)


@torch.compiler.disable
def _keeping_the_mask(layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The layer makes a new mask out of the selection alone, so the one that it was given is kept at hand."""
    token = _layer_mask.set(next((x for x in (*args, *kwargs.values()) if isinstance(x, RingMask)), None))
    try:
        return forward(*args, **kwargs)
    finally:
        _layer_mask.reset(token)


def _indexer_forward(indexer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = Arguments(indexer, args, kwargs)
    mask = arguments.named.get("attention_mask")
    if not isinstance(mask, RingMask) or (run := mask.owner) is None:
        return forward(*args, **kwargs)

    @torch.no_grad()  # a selection has no gradient
    def select(kind: type[Indexing]) -> Tensor:
        indexing = kind(run.names[indexer], run)
        return arguments.call(forward, attention_mask=indexing, cache=indexing)

    if not isinstance(run, Shard):
        return select(Indexing)
    require_stated_boundaries(run, indexer)
    cache = run.attention.cache_of(indexer)
    if cache is None:
        return select(ShardIndexing)
    if cache.recalls:  # its modules still run: an adapter's dropout must draw as often as it did in the forward
        select(Indexing)
    return cache.recall_or(lambda: (select(ShardIndexing),))[0]


def _put_stand_ins_into(file: dict[str, Any]) -> None:
    stand_in(file, _MAKE_MASK, _causal_mask)
    stand_in(file, _APPLY_SELECTION, _mask_with_selection)
    for step, names in ("prepare", _PREPARE), ("select", _SELECT):
        for name in file.keys() & names:
            stand_in(file, name, partial(handing_over, Indexing, step))


def _causal_mask(plain: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """The keys that an indexer may select from, all of which the ring fetches."""
    if config._attn_implementation != NAME:
        return plain(config, *args, **kwargs)
    return make_mask(causal_mask_function, kwargs.get("attention_mask"))


def _mask_with_selection(plain: Callable[..., Any], config: Any, topk_indices: Tensor, *args: Any, **kw: Any) -> Any:
    if (mask := _layer_mask.get()) is None or mask.owner is None:
        return plain(config, topk_indices, *args, **kw)
    return _SelectionMask(mask.function, mask.padding, Selecting(mask.owner, topk_indices))


class _SelectionMask(RingMask):
    def repeat_interleave(self, *_: Any, **__: Any) -> RingMask:
        """For a layer that hands each K/V head's selection on to its query heads."""
        return self
