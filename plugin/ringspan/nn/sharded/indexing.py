"""Rules that select tokens or features of a sharded tensor, and that join tensors. No token changes its rank.

The index is applied to the tokens' numbers, so torch itself works out which tokens end up where:

    numbers  0 1 2 3     [:, :-1]   0 1 2      owners  0 1 1 0   ->   0 1 1
             4 5 6 7                4 5 6              0 1 1 0        0 1 1
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.spread import Spread
from ringspan.nn.sharded.tensor import ALL_TOKENS, NotLocal, ShardedTensor, View, part_of, unwrap, wrap
from ringspan.nn.sharded.views import as_features, on_meta, rearranged
from ringspan.schedule.ranges import Selection, to_device

EVERYTHING = slice(None)
Entries = list[tuple[int | None, Any]]  # an index, one entry at a time, with the axis that each acts on


@rule_for("__getitem__")
def _getitem(function: Function, x: Tensor, index: Any) -> Tensor:
    if not isinstance(x, ShardedTensor):
        raise NotLocal
    old, entries = x.form, _entries(x, index)
    result, twin = on_meta(Tensor.__getitem__, x, tuple(entry for _, entry in entries))
    listed = [axis for axis, entry in entries if isinstance(entry, Tensor)]
    # In `x[tokens, labels]`, each token has its own feature.
    paired = [axis for axis in listed if axis in old.feature_axes] if len(listed) > 1 else []
    if len(paired) == len(listed) > 0 or not result.numel():
        raise NotLocal

    def on_numbers(axis: int | None, entry: Any) -> Any:
        if axis not in old.feature_axes or axis in paired:
            return entry
        return (
            entry.new_zeros((1,) * entry.ndim)
            if isinstance(entry, Tensor)
            else 0
            if isinstance(entry, int)
            else EVERYTHING
        )

    numbers = old.numbered()
    numbers = numbers.expand([old.shape[axis] if axis in paired else size for axis, size in enumerate(numbers.shape)])
    token_index = tuple(on_numbers(*entry) for entry in entries)
    sources = numbers[token_index]
    spread = old.spread
    tokens: Selection = ALL_TOKENS
    if any(axis in old.token_axes and not _keeps_all(entry, old.shape[axis or 0]) for axis, entry in entries):
        spread, tokens = old.spread.select(sources.flatten())
    form = Form.of(result.shape, (axis for axis, size in enumerate(sources.shape) if size != 1), spread)
    features = {axis: entry for axis, entry in entries if axis in old.feature_axes}

    if paired:
        part = unwrap(x).movedim([old.local_axis(axis) for axis in paired], list(range(1, len(paired) + 1)))
        picks = [torch.arange(len(part), device="cpu")[tokens]]
        for axis in paired:
            along = torch.arange(old.shape[axis], device="cpu").view([-1 if i == axis else 1 for i in range(x.ndim)])
            picks.append(along.expand_as(numbers)[token_index].flatten()[spread.mine])
            del features[axis]
        part = part[tuple(to_device(pick, part.device) for pick in picks)]
        return wrap(part[EVERYTHING, *features.values()], form)
    view = View(x, tokens, lambda part: as_features(form)(part[EVERYTHING, *features.values()]))
    return rearranged(view, form, result, twin)


def _keeps_all(entry: Any, size: int) -> bool:
    return isinstance(entry, slice) and entry.indices(size) == (0, size, 1)


def _entries(x: ShardedTensor, index: Any) -> Entries:
    """With an entry for every axis, and with lists and masks as int64 tensors on the host."""
    flat: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, ShardedTensor) and entry.is_small:
            entry = entry.full_tensor()
        if isinstance(entry, list | range) and all(isinstance(each, int) for each in entry) and len(entry):
            entry = torch.tensor(entry, device="cpu")
        if isinstance(entry, ShardedTensor | bool) or not isinstance(entry, Tensor | int | slice | type(...) | None):
            raise NotLocal
        flat.append(entry)

    def axes_of(entry: Any) -> int:
        return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1

    unnamed, axis = x.ndim - sum(map(axes_of, flat)), 0
    if unnamed < 0 or sum(entry is ... for entry in flat) > 1:
        raise NotLocal
    entries: Entries = []
    for entry in flat if any(entry is ... for entry in flat) else [*flat, ...]:
        if entry is None:
            entries.append((None, None))
            continue
        for each in [EVERYTHING] * unnamed if entry is ... else _on_the_host(entry, x.shape[axis:]):
            entries.append((axis, each))
            axis += 1
    return entries


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)


def _on_the_host(entry: Any, sizes: Sequence[int]) -> list[Any]:
    """An index that is out of range must fail on all ranks, so it goes the general way."""
    if not isinstance(entry, Tensor):
        return [entry]
    if _is_mask(entry):
        if not entry.ndim or entry.shape != sizes[: entry.ndim]:
            raise NotLocal
        return list(entry.cpu().nonzero().T)
    entry = entry.cpu()
    if entry.is_floating_point() or ((entry < -sizes[0]) | (entry >= sizes[0])).any():
        raise NotLocal
    return [entry.long() if entry.ndim else int(entry)]


def along(x: Tensor, axis: int, entry: Any) -> Tensor:
    return _getitem(Tensor.__getitem__, x, (EVERYTHING,) * (axis % x.ndim) + (entry,))


@rule_for("__setitem__", edits=True)
def _setitem(function: Function, x: Tensor, index: Any, value: Any) -> None:
    if not isinstance(x, ShardedTensor):
        raise NotLocal
    listed = [(axis, entry) for axis, entry in _entries(x, index) if isinstance(entry, Tensor)]
    if not listed:
        view = _getitem(Tensor.__getitem__, x, index)
        view.copy_(value if isinstance(value, Tensor) else x.new_tensor(value))
        return
    # One number for some whole tokens, or for some features of all tokens: a mask of that size will do.
    others = [entry for _, entry in _entries(x, index) if not isinstance(entry, Tensor)]
    if isinstance(value, Tensor) or any(entry != EVERYTHING for entry in others):
        raise NotLocal
    axes = {axis for axis, _ in listed if axis is not None}
    if axes & set(x.form.token_axes) and any(x.shape[axis] > 1 for axis in axes & set(x.form.feature_axes)):
        raise NotLocal
    mask = torch.zeros(
        [size if axis in axes else 1 for axis, size in enumerate(x.shape)], dtype=torch.bool, device=x.device
    )
    mask[tuple(dict(listed).get(axis, EVERYTHING) for axis in range(x.ndim))] = True
    x.masked_fill_(mask, value)


@rule_for("narrow select index_select flip roll")
def _select(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each acts along one axis, so it is tried on that axis's indices."""
    place, keyword = (
        (1, "dims") if function.__name__ == "roll" else (0, "dims" if function.__name__ == "flip" else "dim")
    )
    axes = args[place] if len(args) > place else kwargs.get(keyword)
    axes = list(axes) if isinstance(axes, Sequence) else [axes]
    too_many = function.__name__ == "flip" and len(args) > 1
    if not isinstance(x, ShardedTensor) or too_many or len(axes) != 1 or not isinstance(axis := axes[0], int):
        raise NotLocal
    shape = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
    indices = function(torch.arange(x.shape[axis], device=x.device).view(shape), *args, **kwargs).flatten()
    if function.__name__ == "select":
        return along(x, axis, int(indices))
    if function.__name__ == "narrow" and len(indices):
        return along(x, axis, slice(int(indices[0]), int(indices[-1]) + 1))
    return along(x, axis, indices)


@rule_for("split split_with_sizes chunk tensor_split unbind")
def _split(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    is_unbind = function.__name__ == "unbind"
    axis = kwargs.get("dim", (*args, 0, 0)[0 if is_unbind else 1])
    if is_unbind:
        return tuple(along(x, axis, number) for number in range(x.shape[axis]))
    edges = [0, *accumulate(piece.shape[axis] for piece in on_meta(function, x, *args, **kwargs)[0])]
    if edges[-1] != x.shape[axis]:  # pieces that overlap
        raise NotLocal
    return tuple(along(x, axis, slice(*span)) for span in pairwise(edges))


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
    parts = torch.cat([as_features(form)(part_of(x, each)) for x, each in zip(tensors, forms, strict=True)])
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
