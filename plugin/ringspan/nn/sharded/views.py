"""Rules that reshape a sharded tensor or reorder its axes. No token changes its rank.

Each runs the function on a meta tensor first. That raises the plain tensor's errors, and tells the result's shape
and whether it is a view.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.tensor import ALL_TOKENS, NotLocal, ShardedTensor, View, wrap, wrap_view
from ringspan.schedule.ranges import Selection

_MOST_MERGED = 64  # features that a reshape may merge with the tokens: each then needs an owner of its own


def on_meta(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """The function's result for a tensor like `x` that has no values, and that tensor."""
    twin, args, kwargs = tree_map_only(ShardedTensor, _twin, (x, args, kwargs))
    return function(twin, *args, **kwargs), twin


def _twin(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def rearranged(view: View, form: Form, result: Tensor, twin: Tensor) -> ShardedTensor:
    """A view or a copy, whichever `result` is of `twin`."""
    if result.untyped_storage() is twin.untyped_storage():
        return wrap_view(view, form, result.stride())
    return wrap(view.read(), form)


def as_features(form: Form) -> Callable[[Tensor], Tensor]:
    return lambda part: part.reshape(len(part), *form.feature_shape)


@rule_for("detach data")
def _detach(function: Function, x: ShardedTensor) -> Tensor:
    return wrap_view(View(x, ALL_TOKENS, as_features(x.form), has_gradient=False), x.form, x.stride())


@rule_for("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze contiguous")
def _reshape(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        result, twin = on_meta(function, x, *args, **kwargs)
    except (RuntimeError, ValueError):  # a result's strides may differ from the plain one's, so never insist on them
        result, twin = on_meta(function, torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if not isinstance(x, ShardedTensor):  # only the other tensor's shape was asked for
        return result
    if result is twin:
        return x
    if result.dtype != x.dtype or not x.numel():
        raise NotLocal
    form = _reshaped(x.form, result.shape)
    merged = form.tokens // x.form.tokens
    view = View(x, ALL_TOKENS, lambda part: part.reshape(len(part) * merged, *form.feature_shape))
    return rearranged(view, form, result, twin)


def _reshaped(form: Form, shape: torch.Size) -> Form:
    old_axes, new_axes = ([axis for axis, size in enumerate(each) if size != 1] for each in (form.shape, shape))
    if [form.shape[axis] for axis in old_axes] == [shape[axis] for axis in new_axes]:
        return Form.of(shape, (new_axes[old_axes.index(axis)] for axis in form.token_axes), form.spread)
    if not form.token_axes:
        return Form.of(shape, (), form.spread)

    # The tokens must be one stretch of axes, before and after. It may take in a few features that follow it.
    first, last = form.token_axes[0], form.token_axes[-1]
    in_front, products = math.prod(form.shape[:first]), [1, *accumulate(shape, mul)]
    if math.prod(form.shape[first : last + 1]) != form.tokens or in_front not in products:
        raise NotLocal
    stop = next(axis for axis, product in enumerate(products) if product % (in_front * form.tokens) == 0)
    merged = products[stop] // (in_front * form.tokens)
    if merged > 1 and (merged > _MOST_MERGED or in_front > 1):
        raise NotLocal
    return Form.of(shape, range(products.index(in_front), stop), form.spread.finer(merged))


@rule_for("transpose permute movedim moveaxis swapaxes swapdims t T mT")
def _permute(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    result, twin = on_meta(function, x, *args, **kwargs)
    numbered_axes = torch.empty(tuple(range(x.ndim)), device="meta")  # each axis has its own number as its size
    order = list(function(numbered_axes, *args, **kwargs).shape)
    old = x.form
    tokens: Selection = ALL_TOKENS
    spread = old.spread
    if tuple(axis for axis in order if axis in old.token_axes) != old.token_axes:
        spread, tokens = spread.select(old.numbered().permute(order).flatten())
    form = Form.of(result.shape, sorted(map(order.index, old.token_axes)), spread)
    local_order = [0, *(old.local_axis(axis) for axis in order if axis in old.feature_axes)]
    return rearranged(View(x, tokens, lambda part: part.permute(local_order)), form, result, twin)


@rule_for("expand expand_as broadcast_to")
def _expand(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, twin = on_meta(function, x, *args, **kwargs)
    if not isinstance(x, ShardedTensor):
        return result
    before = x.form.with_ndim(result.ndim)
    form = Form(tuple(result.shape), before.token_axes, before.spread)
    view = View(x, ALL_TOKENS, lambda part: as_features(before)(part).expand(len(part), *form.feature_shape))
    return rearranged(view, form, result, twin)
