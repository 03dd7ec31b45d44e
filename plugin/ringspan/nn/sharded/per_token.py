"""Rules for work on each token alone: elementwise functions, and anything along a feature axis."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.nn.randomness import own_random_stream
from ringspan.nn.sharded.dispatch import RULES, Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.indexing import along, gather_tokens
from ringspan.nn.sharded.spread import NotLocal
from ringspan.nn.sharded.tensor import ShardedTensor, part_of, unwrap, wrap

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"


def lead_of(*values: Any) -> ShardedTensor:
    """The operand whose tokens the others follow."""
    sharded = (x for x in tree_leaves(values) if isinstance(x, ShardedTensor))
    return max(sharded, key=lambda x: x.form.tokens)


def on_parts(form: Form, values: Any) -> Any:
    """The same nest, with this rank's part of each tensor. A scalar stays one, for the sake of type promotion."""

    def local(x: Tensor) -> Tensor:
        if x.ndim:
            return part_of(x, form)
        return form.spread.ring.use(x.full_tensor() if isinstance(x, ShardedTensor) else x)

    return tree_map_only(Tensor, local, values)


@rule_for(" ".join(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")))
@rule_for(
    """
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __neg__ __pos__ __abs__
    abs add addcdiv addcmul atan2 bitwise_and bitwise_not bitwise_or ceil clamp clamp_max clamp_min clip cos cosh
    div divide eq erf erfc exp exp2 expm1 floor floor_divide fmod ge gt isclose isfinite isinf isnan isneginf isposinf
    le lerp log log10 log1p log2 logaddexp logical_and logical_not logical_or logit lt masked_fill maximum minimum mul
    multiply nan_to_num ne neg negative pow reciprocal remainder round rsqrt rsub sigmoid sign sin sinh sqrt square
    sub subtract tan tanh true_divide trunc where xlogy entr expit xlog1py
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu silu softplus softsign
    clone copy fill zero empty_like full_like ones_like zeros_like _to_copy
    """
)
def elementwise(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if function.__name__ == "where" and len(args) + len(kwargs) == 1:  # that is `nonzero`
        raise NotLocal
    form = lead_of(tensors).form.with_ndim(len(torch.broadcast_shapes(*(x.shape for x in tensors))))
    if not form.shape:
        raise NotLocal
    strides = _strides_of_result(tensors, kwargs)
    args, kwargs = on_parts(form, (args, kwargs))
    part = function(*args, **kwargs)
    return wrap(part, form.with_features(part.shape[1:]), strides)


def _strides_of_result(operands: list[Tensor], kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """It has its axes in memory as its operands do. That decides whether a later `contiguous` or `reshape` copies."""
    if all(x.is_contiguous() for x in operands) or kwargs.get("memory_format") == torch.contiguous_format:
        return None
    twins = [torch.empty_strided(x.shape, x.stride(), device="meta") for x in operands]
    return (reduce(torch.mul, twins) * 1).stride()


@rule_for("to type type_as float double half bfloat16 long int short bool byte cpu cuda")
def _cast(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(ShardedTensor, lambda like: like.new_empty(0), (args, kwargs))
    if not isinstance(x, ShardedTensor):
        return function(x, *args, **kwargs)
    part = unwrap(x)
    cast = function(part, *args, **kwargs)
    if cast is part or not isinstance(cast, Tensor):  # `x.type()` gives a name
        return x if cast is part else cast
    return wrap(cast, x.form, _strides_of_result([x], kwargs))


@rule_for("dropout")
def _dropout(function: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    part = unwrap(x)
    with own_random_stream(x.form.spread.ring.transport.rank, part.device):
        dropped = function(part, *args, **kwargs)
    return x if dropped is part else wrap(dropped, x.form)


def along_features(place: int, default: int | None = None) -> Callable[..., Any]:
    """The rule for functions whose argument `dim` comes at this place, and whose tensors all have the same axes."""

    def rule(function: Function, *args: Any, **kwargs: Any) -> Any:
        lead = lead_of(args, kwargs)
        form, keyword = lead.form, "axis" if "axis" in kwargs else "dim"
        given = args[place] if len(args) > place else kwargs.get(keyword, default)
        axes = axes_of(given, lead.ndim)
        if any(axis in form.token_axes for axis in axes) or not _all_have(lead.ndim, args, kwargs):
            raise NotLocal
        local_axes = [form.local_axis(axis) for axis in axes]
        local: Any = local_axes[0] if isinstance(given, int) else local_axes
        args, kwargs = on_parts(form, (args, kwargs))
        if len(args) > place:
            results = function(*args[:place], local, *args[place + 1 :], **kwargs)
        else:
            results = function(*args, **kwargs | {keyword: local})

        def whole(part: Tensor) -> Tensor:
            kept = form if part.ndim == 1 + len(form.feature_axes) else form.without(axes)
            return wrap(part, kept.with_features(part.shape[1:]))

        return tree_map_only(Tensor, whole, results)

    return rule


def axes_of(dim: Any, ndim: int) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim
    if (
        not isinstance(axes, Sequence)
        or not axes
        or not all(type(axis) is int and -ndim <= axis < ndim for axis in axes)
    ):
        raise NotLocal
    return [axis % ndim for axis in axes]


def _all_have(ndim: int, *values: Any) -> bool:
    return all(x.ndim in (0, ndim) for x in tree_leaves(values) if isinstance(x, Tensor))


_SECOND_IS_DIM = "softmax log_softmax softmin argmax argmin cumsum cumprod logcumsumexp prod var std median"
RULES.update(dict.fromkeys(_SECOND_IS_DIM.split(), along_features(1)))
RULES.update(dict.fromkeys(("sort", "argsort"), along_features(1, default=-1)))
RULES.update(dict.fromkeys(("topk", "kthvalue"), along_features(2, default=-1)))
RULES.update(dict.fromkeys(("normalize", "cosine_similarity"), along_features(2, default=1)))


@rule_for("gather scatter scatter_add take_along_dim")
def _by_index(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The index may be shorter than the tensor along the tokens, and a bad one must fail on every rank."""
    names = ("indices", "dim") if function.__name__ == "take_along_dim" else ("dim", "index")
    given = dict(zip(names, args, strict=False)) | kwargs
    index = given.get("index", given.get("indices"))
    if not isinstance(x, ShardedTensor) or not isinstance(index, Tensor) or index.ndim != x.ndim:
        raise NotLocal
    (axis,) = axes_of(given.get("dim"), x.ndim)
    if not index.numel() or not 0 <= int(index.min()) <= int(index.max()) < x.shape[axis]:
        raise NotLocal
    if axis in x.form.token_axes and function.__name__ == "gather":
        return gather_tokens(x, axis, index)
    for token_axis in x.form.token_axes if function.__name__ == "gather" else ():
        if 1 < index.shape[token_axis] < x.shape[token_axis]:
            x = along(x, token_axis, slice(index.shape[token_axis]))
    tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.ndim)
    if any(each.ndim != x.ndim or each.shape[a] != x.shape[a] for each in tensors for a in lead_of(x).form.token_axes):
        raise NotLocal
    return along_features(1 + names.index("dim"))(function, x, *args, **kwargs)
