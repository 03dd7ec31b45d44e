"""Rules that look up sharded indices in a plain table, such as a codebook or RoPE's angles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.operands import require_within
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, unwrap, wrap


def _for_each_index(index: Any, lowest: int, stop: int, entries_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Look up a table's entries for a sharded index. An entry's axes come after the index's."""
    if not isinstance(index, ShardedTensor) or index.dtype not in (torch.int64, torch.int32) or not index.ndim:
        raise NotLocal
    require_within(index, lowest, stop)
    form, part = index.form, entries_of(unwrap(index))
    return wrap(part, Form((*form.shape, *part.shape[1 + len(form.feature_axes) :]), form.token_axes, form.spread))


def look_up(table: Tensor, index: Any, lowest: int | None = None) -> Tensor:
    """`table[index]`"""
    if not table.ndim:
        raise NotLocal
    lowest = -len(table) if lowest is None else lowest
    return _for_each_index(index, lowest, len(table), lambda part: index.form.spread.ring.use(table)[part])


@rule_for("embedding")
def _embedding(function: Function, ids: Any, weight: Tensor, **options: Any) -> Tensor:
    counts_all_ids = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
    if function is not F.embedding or isinstance(weight, ShardedTensor) or counts_all_ids or options.get("sparse"):
        raise NotLocal
    use = ids.form.spread.ring.use
    return _for_each_index(ids, 0, len(weight), lambda part: function(part, use(weight), **options))


@rule_for("one_hot")
def _one_hot(function: Function, x: ShardedTensor, num_classes: int = -1) -> Tensor:
    classes = int(x.max()) + 1 if num_classes == -1 else num_classes
    return _for_each_index(x, 0, classes, lambda part: function(part, classes))
