"""Rules that reshape a sharded tensor or reorder its axes. No token changes its rank.

Each runs the function on a meta tensor first. That raises the plain tensor's errors, and tells the result's shape
and whether it is a view.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.selector import ALL_TOKENS, Selector
from ringspan.nn.sharded.spread import MOST_PIECES, NotLocal
from ringspan.nn.sharded.tensor import ShardedTensor, View, part_of, twin_of, wrap, wrap_view
from ringspan.schedule.ranges import Selection


def on_meta(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """The function's result for a tensor like `x` that has no values, and that tensor."""
    twin, args, kwargs = tree_map_only(ShardedTensor, twin_of, (x, args, kwargs))
    return function(twin, *args, **kwargs), twin


def rearranged(view: View, form: Form, result: Tensor, twin: Tensor) -> ShardedTensor:
    """A view or a copy, whichever `result` is of `twin`."""
    if result.untyped_storage() is twin.untyped_storage():
        return wrap_view(view, form, result.stride())
    return wrap(view.read(), form)


def as_features(form: Form) -> Callable[[Tensor], Tensor]:
    return lambda part: part.reshape(form.spread.count, *form.feature_shape)


def with_more_token_axes(x: ShardedTensor, axes: Sequence[int]) -> ShardedTensor:
    """A view in which some short feature axes count as tokens, such as the first of two stacked rows."""
    old, axes = x.form, [axis for axis in axes if x.shape[axis] != 1]
    if math.prod(x.shape[axis] for axis in axes) > MOST_PIECES:
        raise NotLocal
    token_axes = sorted([*old.token_axes, *axes])
    shape = [size if axis in token_axes else 1 for axis, size in enumerate(x.shape)]
    spread, tokens = old.spread.select(old.numbered().expand(shape).flatten())
    form = Form.of(x.shape, token_axes, spread)
    places = tuple(at for axis, at in zip(token_axes, form.coordinates(), strict=True) if axis in axes)
    selector = Selector(as_features(form), tokens, paired=tuple(map(old.local_axis, axes)), places=places)
    return wrap_view(View(x, selector), form, x.stride())


@rule_for("detach data")
def _detach(function: Function, x: ShardedTensor) -> Tensor:
    return wrap_view(View(x, Selector(as_features(x.form)), has_gradient=False), x.form, x.stride())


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
    try:
        form = _reshaped(x.form, result.shape)
    except NotLocal:
        x = with_more_token_axes(x, [axis for axis in x.form.feature_axes if axis < x.form.token_axes[-1]])
        form = _reshaped(x.form, result.shape)
    return rearranged(View(x, Selector(as_features(form))), form, result, twin)


def _reshaped(form: Form, shape: torch.Size) -> Form:
    old_axes, new_axes = ([axis for axis, size in enumerate(each) if size != 1] for each in (form.shape, shape))
    if [form.shape[axis] for axis in old_axes] == [shape[axis] for axis in new_axes]:
        return Form.of(shape, (new_axes[old_axes.index(axis)] for axis in form.token_axes), form.spread)
    if not form.token_axes:
        return Form.of(shape, (), form.spread)

    # The tokens must be one stretch of axes, before and after. It may take in features that follow it, or let them go.
    first, last = form.token_axes[0], form.token_axes[-1]
    in_front, products = math.prod(form.shape[:first]), [1, *accumulate(shape, mul)]
    if math.prod(form.shape[first : last + 1]) != form.tokens or in_front not in products:
        raise NotLocal
    # With features in front, a rank's part is not in the whole tensor's order, so its tokens must stay as they are.
    unit = in_front * (form.tokens if in_front > 1 else form.tokens // form.spread.pieces)
    stop = next(axis for axis, product in enumerate(products) if product % unit == 0)
    if in_front > 1 and products[stop] != unit:
        raise NotLocal
    spread = form.spread if in_front > 1 else form.spread.finer(products[stop] // unit)
    return Form.of(shape, range(products.index(in_front), stop), spread)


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
    return rearranged(View(x, Selector(lambda part: part.permute(local_order), tokens)), form, result, twin)


@rule_for("expand expand_as broadcast_to")
def _expand(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, twin = on_meta(function, x, *args, **kwargs)
    if not isinstance(x, ShardedTensor):  # as in `mask.expand_as(logits)`, which must not be cast or summed whole
        (like,) = *args, *kwargs.values()
        part = part_of(x, like.form).expand(-1, *like.form.feature_shape)
        return x if result.shape == x.shape else wrap(part, like.form, result.stride())
    before = x.form.with_ndim(result.ndim)
    form = Form(tuple(result.shape), before.token_axes, before.spread)
    selector = Selector(lambda part: as_features(before)(part).expand(len(part), *form.feature_shape))
    return rearranged(View(x, selector), form, result, twin)


@rule_for("broadcast_tensors")
def _broadcast(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)
