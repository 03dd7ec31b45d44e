"""Rules that join tensors, or pad one. Each token stays on its rank, and those of a plain tensor are dealt out."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.indexing import along
from ringspan.sharded.operands import axes_of, lead_of
from ringspan.sharded.spread import NotLocal, Spread, pick
from ringspan.sharded.tensor import ShardedTensor, part_of, unwrap, wrap


@rule_for("stack")
def _stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(torch.cat, [x.unsqueeze(dim) for x in tensors], dim)


@rule_for("hstack vstack")
def _stack_along_a_fixed_axis(function: Function, tensors: Sequence[Tensor]) -> Tensor:
    if any(x.ndim < 2 for x in tensors):
        raise NotLocal
    return _cat(torch.cat, tensors, int(function.__name__ == "hstack"))


@rule_for("cat concat concatenate")
def _cat(function: Function, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Tensor:
    lead = lead_of(tensors)
    form, dtype = lead.form, lead.dtype
    tensors = [x for x in tensors if x is lead or (x.shape, x.dtype) != ((0,), dtype)]  # torch skips these, too
    (axis,) = axes_of(dim if axis is None else axis, len(form.shape))
    if len({(x.shape[:axis], x.shape[axis + 1 :], x.ndim) for x in tensors}) > 1 or 0 in form.shape:
        raise NotLocal
    if axis in form.feature_axes:
        joined = torch.cat([part_of(x, form) for x in tensors], form.local_axis(axis))
        return wrap(joined, form.with_features(joined.shape[1:]))

    shape = (*form.shape[:axis], sum(x.shape[axis] for x in tensors), *form.shape[axis + 1 :])
    forms = [_form_beside(x, form) for x in tensors]
    firsts = accumulate((each.tokens for each in forms), initial=0)
    numbers = torch.cat([each.numbered() + first for each, first in zip(forms, firsts, strict=False)], axis)
    end_to_end = Spread(form.spread.ring, torch.cat([each.spread.owners for each in forms]))
    spread, order = end_to_end.select(numbers.flatten())
    parts = torch.cat(
        [
            part_of(x, each).reshape(each.spread.count, *form.feature_shape)
            for x, each in zip(tensors, forms, strict=True)
        ]
    )
    return wrap(pick(parts, order), Form.of(shape, form.token_axes, spread))


def _form_beside(x: Tensor, lead: Form) -> Form:
    """The form of x with the token axes of `lead`. A plain tensor's tokens are spread evenly."""
    form = Form.of(x.shape, lead.token_axes, lead.spread)
    if isinstance(x, ShardedTensor) and x.form.token_axes == form.token_axes:
        return x.form
    return Form(form.shape, form.token_axes, Spread.even(lead.spread.ring, form.tokens))


@rule_for("pad")
def _pad(
    function: Function, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * x.ndim or 0 in x.shape:
        raise NotLocal
    sides = dict(zip(range(x.ndim - 1, -1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False))
    if mode != "constant":
        function(torch.empty(x.shape, device="meta"), pad, mode, value)  # for its errors
        for axis, each in sides.items():
            indices = torch.arange(x.shape[axis], dtype=torch.float64, device="cpu")
            x = along(x, axis, function(indices[None], each, mode)[0].long())
        return x
    if any(-min(before, 0) - min(after, 0) >= x.shape[axis] for axis, (before, after) in sides.items()):
        raise NotLocal

    form = lead_of(x).form
    of_features = [size for axis in reversed(form.feature_axes) for size in sides.get(axis, (0, 0))]
    part = function(unwrap(lead_of(x)), of_features, mode, value)
    x = wrap(part, form.with_features(part.shape[1:]))
    filling = x.new_full((), value or 0)
    for axis in form.token_axes:
        before, after = sides.get(axis, (0, 0))
        x = along(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
        first, last = (filling.expand(*x.shape[:axis], max(size, 0), *x.shape[axis + 1 :]) for size in (before, after))
        if first.numel() or last.numel():
            x = _cat(torch.cat, [first, x, last], axis)
    return x
