"""Rules for work on each token alone: elementwise functions, anything along a feature axis, and linear layers."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.nn.randomness import own_random_stream
from ringspan.nn.sharded.dispatch import RULES, Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.indexing import along
from ringspan.nn.sharded.tensor import NotLocal, ShardedTensor, part_of, unwrap, wrap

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
    args, kwargs = on_parts(form, (args, kwargs))
    part = function(*args, **kwargs)
    return wrap(part, form.with_features(part.shape[1:]))


@rule_for("to type type_as float double half bfloat16 long int short bool byte cpu cuda")
def _cast(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(ShardedTensor, lambda like: like.new_empty(0), (args, kwargs))
    if not isinstance(x, ShardedTensor):
        return function(x, *args, **kwargs)
    part = unwrap(x)
    cast = function(part, *args, **kwargs)
    return x if cast is part else wrap(cast, x.form) if isinstance(cast, Tensor) else cast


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
    if axis in x.form.token_axes or not index.numel() or not 0 <= int(index.min()) <= int(index.max()) < x.shape[axis]:
        raise NotLocal
    for token_axis in x.form.token_axes if function.__name__ == "gather" else ():
        if 1 < index.shape[token_axis] < x.shape[token_axis]:
            x = along(x, token_axis, slice(index.shape[token_axis]))
    tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.ndim)
    if any(each.ndim != x.ndim or each.shape[a] != x.shape[a] for each in tensors for a in lead_of(x).form.token_axes):
        raise NotLocal
    return along_features(1 + names.index("dim"))(function, x, *args, **kwargs)


@rule_for("linear layer_norm rms_norm")
def on_last_axes(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A layer whose other tensors are weights."""
    others = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if not isinstance(x, ShardedTensor) or any(isinstance(each, ShardedTensor) for each in others):
        raise NotLocal
    is_norm = function.__name__.endswith("norm")
    read = len(args[0] if args else kwargs["normalized_shape"]) if is_norm else 1
    if read > x.ndim or any(axis >= x.ndim - read for axis in x.form.token_axes):
        raise NotLocal
    args, kwargs = tree_map_only(Tensor, x.form.spread.ring.use, (args, kwargs))
    part = function(unwrap(x), *args, **kwargs)
    form = x.form if part.ndim > len(x.form.feature_axes) else x.form.without([x.ndim - 1])  # a vector for a weight
    return wrap(part, form.with_features(part.shape[1:]))


@rule_for("matmul __matmul__ mm bmm")
def _matmul(function: Function, left: Tensor, right: Tensor) -> Tensor:
    right_is_a_weight = not isinstance(right, ShardedTensor) and right.ndim <= 2
    if right_is_a_weight and isinstance(left, ShardedTensor) and left.ndim - 1 not in left.form.token_axes:
        return on_last_axes(torch.matmul, left, right)
    if left.ndim != right.ndim or left.ndim < 2:
        raise NotLocal
    return _einsum(torch.einsum, "...ij,...jk->...ik", left, right)


@rule_for("addmm")
def _addmm(function: Function, bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    if scales or bias.ndim != 1 or isinstance(bias, ShardedTensor):
        raise NotLocal
    return on_last_axes(torch.nn.functional.linear, left, right.T, bias)


@rule_for("einsum")
def _einsum(function: Function, equation: Any, *operands: Any) -> Tensor:
    """The letters of the tokens become one. If the result lacks them, it is summed over the ring."""
    if not isinstance(equation, str) or "->" not in equation or not all(isinstance(x, Tensor) for x in operands):
        raise NotLocal
    token, *unused = (letter for letter in string.ascii_letters if letter not in equation)
    inputs, output = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    dots = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    for_dots = "".join(unused[: max(dots)])
    terms = [term.replace("...", for_dots[len(for_dots) - count :]) for term, count in zip(terms, dots, strict=True)]
    output = output.replace("...", for_dots)

    lead = lead_of(operands)
    lead_term = next(term for term, x in zip(terms, operands, strict=True) if x is lead)
    letters = "".join(lead_term[axis] for axis in lead.form.token_axes)
    kept = "".join(letter for letter in output if letter in letters)
    if not letters or kept not in (letters, "") or any(len(set(term)) < len(term) for term in terms):
        raise NotLocal

    def rest(term: str) -> str:
        return "".join(letter for letter in term if letter not in letters)

    parts, local_terms = [], []
    for term, x in zip(terms, operands, strict=True):
        if rest(term) == term and not isinstance(x, ShardedTensor):
            parts.append(lead.form.spread.ring.use(x))
            local_terms.append(term)
            continue
        # Its token letters go in front, with an axis of size 1 for any that it lacks.
        in_front = x.permute([term.index(letter) for letter in letters + rest(term) if letter in term])
        in_front = in_front[tuple(slice(None) if letter in term else None for letter in letters)]
        shape = lead.form.token_shape + in_front.shape[len(letters) :]
        parts.append(part_of(in_front, Form.of(shape, range(len(letters)), lead.form.spread)))
        local_terms.append(token + rest(term))
    part = torch.einsum(f"{','.join(local_terms)}->{token * bool(kept)}{rest(output)}", *parts)
    if not kept:
        return lead.form.spread.ring.sum(part)
    sizes = dict(zip(letters + rest(output), lead.form.token_shape + part.shape[1:], strict=True))
    return wrap(part, Form.of([sizes[letter] for letter in output], map(output.index, letters), lead.form.spread))
