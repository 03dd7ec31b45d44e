"""Rules that select tokens or features of a sharded tensor. No token changes its rank.

The index is applied to the tokens' numbers, so torch itself works out which tokens end up where:

    numbers  0 1 2 3     [:, :-1]   0 1 2      owners  0 1 1 0   ->   0 1 1
             4 5 6 7                4 5 6              0 1 1 0        0 1 1
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ringspan.schedule.ranges import Selection
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.index import EVERYTHING, IndexEntry, read_index
from ringspan.sharded.lookups import look_up
from ringspan.sharded.operands import axes_of, tensors_in
from ringspan.sharded.selector import ALL_TOKENS, Selector
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, View, all_plain, part_of, unwrap, wrap
from ringspan.sharded.views import as_features, on_meta, rearranged


@rule_for("__getitem__")
def _getitem(function: Function, x: Tensor, index: Any) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return look_up(x, index)
    if _is_a_whole_mask(index, x):
        return _masked_select(torch.masked_select, x, index)
    entries = read_index(index, x.shape)
    result, twin = on_meta(Tensor.__getitem__, x, tuple(entry.value for entry in entries))
    selector, form, _ = _selection(x.form, entries, result.shape)
    return rearranged(View(x, selector), form, result, twin)


@rule_for("__setitem__", edits=True)
def _setitem(function: Function, x: Tensor, index: Any, new: Any) -> None:
    if not isinstance(x, ShardedTensor):
        raise NotLocal
    new = new if isinstance(new, Tensor) else x.new_tensor(new)
    if _is_a_whole_mask(index, x) and not new.ndim:
        x.masked_fill_(index, new)
    else:
        x.assign(unwrap(put(x, index, new)))


def put(x: ShardedTensor, index: Any, new: Tensor, accumulate: bool = False) -> ShardedTensor:
    """A copy of `x` after `x[index] = new`. Each new value travels to the rank that holds its place."""
    entries = read_index(index, x.shape)
    result, _ = on_meta(Tensor.__getitem__, x, tuple(entry.value for entry in entries))
    selector, form, sources = _selection(x.form, entries, result.shape)
    if accumulate:
        if any(isinstance(each, Tensor) for each in selector.features):
            raise NotLocal
        return wrap(selector.added(unwrap(x), part_of(new, form)), x.form)
    if selector.features and sources is not None and len(sources.unique()) < sources.numel():
        raise NotLocal  # a token's other features would be written back twice, and get twice their gradient
    return wrap(selector.written(unwrap(x), part_of(new, form)), x.form)


@rule_for("masked_select")
def _masked_select(function: Function, x: Tensor, mask: Tensor) -> Tensor:
    """For a mask that takes all of a token's features or none. They come out in one long axis."""
    if not isinstance(x, ShardedTensor) or mask.dtype != torch.bool or mask.shape[:-1] != x.shape[:-1]:
        raise NotLocal
    of_tokens = mask.any(-1)
    if x.ndim - 1 in x.form.token_axes or not torch.equal(of_tokens, mask.all(-1)):
        raise NotLocal
    return x[all_plain(of_tokens)].flatten()


def _is_a_whole_mask(index: Any, x: ShardedTensor) -> bool:
    is_a_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_a_mask and x.form.numbers_per_token > 1 and not x.is_small


def _selection(old: Form, entries: list[IndexEntry], shape: torch.Size) -> tuple[Selector, Form, Tensor | None]:
    """For an index whose result has this shape: how to read it, its form, and the token that each of its tokens is.

    The last is None if the index only slices features.
    """
    # Several tensors in one index go in step. So in `x[tokens, labels]`, each token has a feature of its own.
    with_tensors = [axis for axis, value in entries if isinstance(value, Tensor)]
    paired = [axis for axis in with_tensors if axis in old.feature_axes] if len(with_tensors) > 1 else []
    if len(paired) == len(with_tensors) > 0:
        raise NotLocal
    features = tuple(value for axis, value in entries if axis in old.feature_axes and axis not in paired)
    features = () if all(type(each) is slice and each == EVERYTHING for each in features) else features
    keeps_the_tokens = all(_keeps_all(value, old.shape[axis]) for axis, value in entries if axis in old.token_axes)
    if keeps_the_tokens and not with_tensors:
        origins = [axis for axis, value in entries if not isinstance(value, int)]  # of the result's axes
        form = Form(tuple(shape), tuple(map(origins.index, old.token_axes)), old.spread)
        return Selector(as_features(form), ALL_TOKENS, features), form, None

    token_index = tuple(_for_the_numbers(entry, old, paired) for entry in entries)
    numbers = old.numbered()
    numbers = numbers.expand([old.shape[axis] if axis in paired else size for axis, size in enumerate(numbers.shape)])
    sources = numbers[token_index]  # shaped like the result, but for the features
    spread = old.spread
    tokens: Selection = ALL_TOKENS
    if not keeps_the_tokens:
        spread, tokens = old.spread.select(sources.flatten())
    form = Form.of(shape, (axis for axis, size in enumerate(sources.shape) if size != 1), spread)

    along_paired = (indices_along(axis, old.shape, "cpu").expand_as(numbers) for axis in paired)
    places = tuple(indices[token_index].flatten()[spread.mine] for indices in along_paired)
    return Selector(as_features(form), tokens, features, tuple(map(old.local_axis, paired)), places), form, sources


def _for_the_numbers(entry: IndexEntry, form: Form, paired: list[int]) -> Any:
    """An index entry adapted to `Form.numbered()`, whose feature axes have size 1. It leaves as many axes."""
    if entry.axis not in form.feature_axes or entry.axis in paired:
        return entry.value
    if isinstance(entry.value, Tensor):
        return entry.value.new_zeros((1,) * entry.value.ndim)
    return 0 if isinstance(entry.value, int) else EVERYTHING


def _keeps_all(value: Any, size: int) -> bool:
    return isinstance(value, slice) and value.indices(size) == (0, size, 1)


def indices_along(axis: int, shape: Sequence[int], device: torch.device | str) -> Tensor:
    """0, 1, 2... along one axis, with all other axes of size 1."""
    return torch.arange(shape[axis], device=device).view([-1 if each == axis else 1 for each in range(len(shape))])


def along(x: Tensor, axis: int, value: Any) -> Tensor:
    """`x` indexed along one axis."""
    return _getitem(Tensor.__getitem__, x, (EVERYTHING,) * (axis % x.ndim) + (value,))


@rule_for("narrow select index_select repeat_interleave")
def _select(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Select along a single axis, by running the function itself on that axis's indices."""
    name = function.__name__
    place = int(name == "repeat_interleave")  # of the argument `dim`
    (axis,) = axes_of(args[place] if len(args) > place else kwargs.get("dim"), x.ndim)
    if not isinstance(x, ShardedTensor):
        if name != "index_select" or axis:
            raise NotLocal
        return look_up(x, args[1] if len(args) > 1 else kwargs["index"], lowest=0)
    args, kwargs = all_plain((args, kwargs))
    device = next((each.device for each in tensors_in(args, kwargs)), "cpu")
    indices = function(indices_along(axis, x.shape, device), *args, **kwargs).flatten()
    if name == "select":
        return along(x, axis, int(indices))
    if name == "narrow" and len(indices):
        return along(x, axis, slice(int(indices[0]), int(indices[-1]) + 1))
    return along(x, axis, indices)


@rule_for("flip")
def _flip(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    on_meta(function, x, *args, **kwargs)
    (dims, *others) = *args, *kwargs.values()
    result: Tensor = x
    for axis in axes_of([dims, *others] if isinstance(dims, int) else dims, x.ndim):
        result = along(result, axis, torch.arange(x.shape[axis], device="cpu").flip(0))
    return result


@rule_for("roll")
def _roll(function: Function, x: ShardedTensor, shifts: Any, dims: Any = ()) -> Tensor:
    axes, shifts = axes_of(dims, x.ndim), [shifts] if isinstance(shifts, int) else shifts
    if not isinstance(shifts, Sequence) or len(shifts) != len(axes):
        raise NotLocal
    result: Tensor = x
    for axis, shift in zip(axes, shifts, strict=True):
        result = along(result, axis, torch.arange(x.shape[axis], device="cpu").roll(shift))
    return result


@rule_for("repeat tile")
def _repeat(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    shape = on_meta(function, x, *args, **kwargs)[0].shape
    if 0 in shape:
        raise NotLocal
    form = x.form.with_ndim(len(shape))
    part = part_of(x, form).repeat(1, *(shape[axis] // form.shape[axis] for axis in form.feature_axes))
    result: Tensor = wrap(part, form.with_features(part.shape[1:]))
    for axis in form.token_axes:
        if shape[axis] != form.shape[axis]:
            result = along(result, axis, torch.arange(shape[axis], device="cpu") % form.shape[axis])
    return result


@rule_for("diff")
def _diff(
    function: Function, input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Any = None
) -> Tensor:
    x = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    if not 0 < n < x.shape[dim]:
        raise NotLocal
    for _ in range(n):
        later, earlier = (x.narrow(dim, first, x.shape[dim] - 1) for first in (1, 0))
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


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
