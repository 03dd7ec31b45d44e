"""Rules that join tensors, or pad one. Each token stays on its rank, and those of a plain tensor are dealt out."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.spread import NotLocal, Spread
from ringspan.nn.sharded.tensor import ShardedTensor, part_of, wrap
from ringspan.schedule.ranges import Selection, to_device


@rule_for("stack")
def _stack(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(torch.cat, [x.unsqueeze(dim) for x in tensors], dim)


@rule_for("cat concat concatenate")
def _cat(function: Function, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Tensor:
    lead = max((x for x in tensors if isinstance(x, ShardedTensor)), key=lambda x: x.form.tokens)
    if others or any(x.ndim != lead.ndim or not x.numel() for x in tensors):
        raise NotLocal
    shape = torch.cat([torch.empty(x.shape, device="meta") for x in tensors], dim).shape
    form, axis = lead.form, dim % lead.ndim
    if axis in form.feature_axes:
        joined = torch.cat([part_of(x, form) for x in tensors], form.local_axis(axis))
        return wrap(joined, form.with_features(joined.shape[1:]))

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
    index: Selection = order if isinstance(order, slice) else to_device(order, parts.device)
    return wrap(parts[index], Form.of(shape, form.token_axes, spread))


def _form_beside(x: Tensor, lead: Form) -> Form:
    """With the token axes of `lead`. A plain tensor's tokens are dealt out evenly."""
    form = Form.of(x.shape, lead.token_axes, lead.spread)
    if isinstance(x, ShardedTensor) and x.form.token_axes == form.token_axes:
        return x.form
    return Form(form.shape, form.token_axes, Spread.even(lead.spread.ring, form.tokens))


@rule_for("pad")
def _pad(
    function: Function, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode != "constant" or min(pad, default=0) < 0 or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise NotLocal
    filling = x.new_full((), value or 0)
    for axis, sides in zip(range(x.ndim - 1, -1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        before, after = (filling.expand(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sides)
        x = _cat(torch.cat, [piece for piece in (before, x, after) if piece is x or piece.numel()], axis)
    return x
