"""Rules that read or write by an index along one axis, as routers do with the tokens that they choose.

Along tokens, every rank learns the index, which has a few numbers for each token. A token that is read stays on its
rank, and a value that is written travels to the rank that holds its place.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.sharded.along_axis import along_axis
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.index import EVERYTHING
from ringspan.sharded.indexing import along, indices_along, put
from ringspan.sharded.operands import axes_of, lead_of, require_within, tensors_in
from ringspan.sharded.spread import MOST_PIECES, NotLocal
from ringspan.sharded.tensor import ShardedTensor, all_plain, part_of, unwrap, wrap


@rule_for("take_along_dim")
def _take_along(function: Function, x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    (axis,) = axes_of(dim, x.ndim)
    if indices.ndim != x.ndim or any(a not in (1, x.shape[i]) for i, a in enumerate(indices.shape) if i != axis):
        raise NotLocal
    return _gather(torch.gather, x, axis, indices.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :]))


@rule_for("gather")
def _gather(function: Function, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = _checked_axis(x, dim, index)
    if isinstance(x, ShardedTensor) and axis in x.form.token_axes:
        order, places = _as_places(x, axis, index)
        return x.permute(order)[places].permute(_inverse(order)).contiguous()
    for token_axis in x.form.token_axes if isinstance(x, ShardedTensor) else ():  # the index may be shorter
        if 1 < index.shape[token_axis] < x.shape[token_axis]:
            x = along(x, token_axis, slice(index.shape[token_axis]))
    return _along_features(function, x, axis, index)


@rule_for("scatter scatter_add scatter_reduce")
def _scatter(function: Function, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    axis = _checked_axis(x, dim, index)
    if not isinstance(x, ShardedTensor) or axis not in x.form.token_axes:
        return _along_features(function, x, axis, index, *args, **kwargs)
    values, *reduction = *args, *kwargs.values()
    if reduction or (isinstance(values, Tensor) and (values.shape, values.dtype) != (index.shape, x.dtype)):
        raise NotLocal
    order, places = _as_places(x, axis, index)
    values = values.permute(order) if isinstance(values, Tensor) else x.new_tensor(values)
    result = put(lead_of(x.permute(order)), places, values, accumulate=function.__name__ == "scatter_add")
    return result.permute(_inverse(order)).contiguous()


def _checked_axis(x: Tensor, dim: int, index: Tensor) -> int:
    (axis,) = axes_of(dim, x.ndim)
    if index.ndim != x.ndim or index.dtype != torch.int64 or 0 in index.shape:
        raise NotLocal
    if any(index.shape[each] > x.shape[each] for each in range(x.ndim) if each != axis):
        raise NotLocal
    require_within(index[tuple(EVERYTHING if stride else slice(1) for stride in index.stride())], 0, x.shape[axis])
    return axis


def _along_features(function: Function, x: Tensor, axis: int, *args: Any, **kwargs: Any) -> Tensor:
    tensors = [each for each in tensors_in(x, args, kwargs) if each.ndim]
    lead = lead_of(tensors)
    if any(each.ndim != x.ndim or each.shape[a] != lead.shape[a] for each in tensors for a in lead.form.token_axes):
        raise NotLocal  # these functions do not broadcast
    return along_axis(1, also_tokens=False)(function, x, axis, *args, **kwargs)


def _as_places(x: ShardedTensor, axis: int, index: Tensor) -> tuple[list[int], tuple[Tensor, ...]]:
    """An order of the axes and an index, such that `x.permute(order)[places]` is what `gather` reads, in that order.

    The features along which the index stays the same, as after `expand`, go last and need no index.
    """
    constant: list[int] = []
    for feature in reversed(x.form.feature_axes):
        first = index.narrow(feature, 0, 1)
        if index.shape[feature] == x.shape[feature] and (
            x.shape[feature] == 1 or not index.stride(feature) or (index == first).all()
        ):
            index, constant = first, [feature, *constant]
    pieces = math.prod(index.shape[feature] for feature in x.form.feature_axes)
    if pieces > MOST_PIECES and index.numel() > x.form.spread.ring.rows * x.form.features:
        raise NotLocal
    indexed = [each for each in range(x.ndim) if each not in constant]
    index = all_plain(index).cpu().squeeze(constant)
    places = (index if each == axis else indices_along(i, index.shape, "cpu") for i, each in enumerate(indexed))
    return indexed + constant, tuple(places)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@rule_for("index_add index_copy index_fill")
def _write_slices(function: Function, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    (axis,), index = axes_of(dim, x.ndim), all_plain(index)
    alpha, (values,) = kwargs.pop("alpha", 1), (*args, *kwargs.values())
    if not isinstance(x, ShardedTensor) or index.ndim != 1 or index.dtype not in (torch.int64, torch.int32):
        raise NotLocal
    if function.__name__ == "index_fill":
        values = torch.as_tensor(values, dtype=x.dtype, device=x.device)
    elif (values.shape, values.dtype) != ((*x.shape[:axis], len(index), *x.shape[axis + 1 :]), x.dtype):
        raise NotLocal
    require_within(index, 0, x.shape[axis])
    values, adds = values if alpha == 1 else values * alpha, function.__name__ == "index_add"
    if adds and axis in x.form.feature_axes:
        return wrap(unwrap(x).index_add(x.form.local_axis(axis), index, part_of(values, x.form)), x.form)
    return put(x, (EVERYTHING,) * axis + (index,), values, accumulate=adds)


@rule_for("index_add_", edits=True)
def _add_up(function: Function, totals: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_add` into a small plain table, as a codebook sums the vectors of each code."""
    if isinstance(totals, ShardedTensor) or not isinstance(source, ShardedTensor) or totals.numel() > source.numel():
        raise NotLocal
    if dim != 0 or source.form.token_axes != (0,) or index.shape != source.shape[:1]:
        raise NotLocal
    require_within(index, 0, len(totals))
    form = source.form
    rows = part_of(index, form.without(form.feature_axes))
    return totals.add_(form.spread.ring.sum(torch.zeros_like(totals).index_add_(0, rows, unwrap(source))))


@rule_for("index_put")
def _index_put(
    function: Function, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    if not isinstance(x, ShardedTensor) or values.dtype != x.dtype:
        raise NotLocal
    return put(x, tuple(indices), values, accumulate)


@rule_for("masked_scatter")
def _masked_scatter(function: Function, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """For a mask that takes whole tokens, as where the vectors of images go among those of the text."""
    if not isinstance(x, ShardedTensor) or mask.ndim != x.ndim or source.shape[-1:] != x.shape[-1:]:
        raise NotLocal
    if mask.shape[:-1] != x.shape[:-1] or mask.dtype != torch.bool or not (mask == mask[..., :1]).all():
        raise NotLocal
    of_tokens, vectors = all_plain(mask[..., 0]), source.reshape(-1, x.shape[-1])
    if len(vectors) < (count := int(of_tokens.sum())) or source.dtype != x.dtype:
        raise NotLocal
    return put(x, of_tokens, vectors[:count])
