"""Rules that reshape a sharded tensor or reorder its axes. No token changes its rank.

Each runs the function on a meta tensor first. That raises the plain tensor's errors, and tells the result's shape
and whether it is a view.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from ringspan.schedule.ranges import Selection
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.operands import map_tensors
from ringspan.sharded.selector import ALL_TOKENS, Selector
from ringspan.sharded.spread import MOST_PIECES, NotLocal, Spread
from ringspan.sharded.tensor import ShardedTensor, View, part_of, twin_of, wrap, wrap_view


def on_meta(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """The function's result for a tensor like `x` that has no values, and that tensor."""
    twin, args, kwargs = map_tensors(twin_of, (x, args, kwargs), ShardedTensor)
    return function(twin, *args, **kwargs), twin


def rearranged(view: View, form: Form, result: Tensor, twin: Tensor) -> ShardedTensor:
    """A view or a copy, whichever `result` is of `twin`."""
    if result.untyped_storage() is twin.untyped_storage():
        return wrap_view(view, form, result.stride())
    return wrap(view.read(), form)


def as_features(form: Form) -> Callable[[Tensor], Tensor]:
    shape = form.spread.count, *form.feature_shape
    return lambda part: part if part.shape == shape else part.reshape(shape)


def with_more_token_axes(x: ShardedTensor, axes: Sequence[int]) -> ShardedTensor:
    """A view in which some short feature axes count as tokens, such as the first of two stacked sequences."""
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
    if not isinstance(x, ShardedTensor):  # only the other tensor's shape was asked for
        return on_meta(function, x, *args, **kwargs)[0]
    try:
        result, twin = on_meta(function, x, *args, **kwargs)
    except (RuntimeError, ValueError):  # a result's strides may differ from the plain one's, so never insist on them
        result, twin = on_meta(function, torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if result is twin:
        return x
    if result.dtype != x.dtype:
        return _reinterpret(function, x, *args, **kwargs)
    if 0 in x.shape:
        raise NotLocal
    try:
        form = _reshaped(x.form, result.shape)
    except NotLocal:
        x = with_more_token_axes(x, [axis for axis in x.form.feature_axes if axis < x.form.token_axes[-1]])
        form = _reshaped(x.form, result.shape)
    return rearranged(View(x, Selector(as_features(form))), form, result, twin)


def _reshaped(form: Form, shape: torch.Size) -> Form:
    token_axes = _axes_of_the_same_tokens(form.shape, form.token_axes, shape)
    # Pieces of tokens become features again where they can.
    if token_axes is not None and (form.spread.pieces == 1 or len(token_axes) == len(form.token_axes)):
        return Form(tuple(shape), token_axes, form.spread)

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
    if in_front > 1 or products[stop] == unit:
        spread = form.spread if in_front > 1 else form.spread.finer(1)
    elif coarser := _coarser(form, products[stop - 1]):
        spread, stop = coarser, stop - 1
    else:
        spread = form.spread.finer(products[stop] // unit)
    return Form.of(shape, range(products.index(in_front), stop), spread)


@lru_cache(maxsize=4096)
def _axes_of_the_same_tokens(
    old: tuple[int, ...], token_axes: tuple[int, ...], new: tuple[int, ...]
) -> tuple[int, ...] | None:
    """None if the new shape merges tokens with features. An axis lies between two running products of the sizes."""
    old_edges, new_edges = ([1, *accumulate(shape, mul)] for shape in (old, new))
    borders: set[int] = set()  # between tokens and features
    for axis in token_axes:
        borders ^= {old_edges[axis], old_edges[axis + 1]}
    if not borders <= set(new_edges):
        return None
    is_inside = [sum(border <= edge for border in borders) % 2 for edge in new_edges]
    return tuple(axis for axis, size in enumerate(new) if size != 1 and is_inside[axis])


def _coarser(form: Form, tokens: int) -> Spread | None:
    """The spread of this many tokens, if each is a run of the old ones on one rank, as a token's heads are."""
    if form.spread.pieces > 1 or tokens <= form.spread.ring.rows or form.tokens % tokens:
        return None
    owners = form.spread.owners.view(tokens, -1)
    return form.spread.with_owners(owners[:, 0].contiguous()) if (owners == owners[:, :1]).all() else None


@rule_for("view_as_complex view_as_real real imag")
def _reinterpret(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """A view with another dtype. The last axis may come, go or change its size."""
    result, twin = on_meta(function, x, *args, **kwargs)
    if result is twin:
        return x
    if any(result.shape[axis : axis + 1] != (x.shape[axis],) for axis in x.form.token_axes):
        raise NotLocal
    selector = Selector(lambda part: function(part.contiguous(), *args, **kwargs))
    return rearranged(View(x, selector), Form(tuple(result.shape), x.form.token_axes, x.form.spread), result, twin)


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


@rule_for("squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_", edits=True)
def _rearrange_in_place(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    x.rearrange(lambda old: getattr(old, function.__name__.removesuffix("_"))(*args, **kwargs))
    return x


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
