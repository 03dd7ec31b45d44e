"""Rules for work on each token alone: elementwise functions and casts."""

from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.indexing import indices_along
from ringspan.sharded.operands import lead_of, map_tensors, on_parts, tensors_in
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, part_of, strides_of, unwrap, wrap
from ringspan.sharded.views import with_more_token_axes

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"


@rule_for(" ".join(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")))
@rule_for(
    """
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __neg__ __pos__ __abs__
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose isfinite isinf isnan isneginf isposinf
    logical_and logical_not logical_or logical_xor where masked_fill maximum minimum fmax fmin nan_to_num heaviside
    bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    abs absolute add addcdiv addcmul div divide floor_divide fmod lerp mul multiply neg negative reciprocal remainder
    rsub sub subtract true_divide ceil floor round trunc fix frac sign sgn signbit copysign
    clamp clamp_max clamp_min clip pow float_power square sqrt rsqrt hypot ldexp
    exp exp2 expm1 log log10 log1p log2 logaddexp logaddexp2 logit xlogy xlog1py entr expit
    sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh arcsin arccos arctan arctan2 arcsinh arccosh
    arctanh sinc deg2rad rad2deg erf erfc erfcx erfinv ndtr ndtri log_ndtr lgamma gammaln digamma i0 i0e i1 i1e
    complex polar angle conj_physical
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid silu
    softplus softshrink softsign tanhshrink threshold _threshold
    clone copy fill zero empty_like full_like ones_like zeros_like _to_copy
    """
)
def elementwise(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    tensors = tensors_in(*args, *kwargs.values())
    if len(args) + len(kwargs) == 1 and function is torch.where:  # that is `nonzero`
        raise NotLocal
    form = lead_of(*tensors).form.with_ndim(max([x.ndim for x in tensors]))
    if not form.shape:
        raise NotLocal
    if len(tensors) > 1 and any(_lacks_token_axes(x, form) for x in tensors):
        args, kwargs = map_tensors(lambda x: _with_token_axes(x, form), (args, kwargs), ShardedTensor)
    part = function(*on_parts(form, args), **on_parts(form, kwargs))
    return wrap(part, form.with_features(part.shape[1:]), _strides_of_result(tensors, kwargs))


def _lacks_token_axes(x: Tensor, lead: Form) -> bool:
    """As a `stack` of single sequences does, whose batch axis counts as a feature."""
    if not isinstance(x, ShardedTensor) or x.form.token_axes == lead.token_axes or x.ndim != len(lead.shape):
        return False
    has_all_tokens = all(x.shape[axis] == lead.shape[axis] for axis in lead.token_axes)
    return has_all_tokens and set(x.form.token_axes) < set(lead.token_axes) and not x.form.is_cheap_to_gather


def _with_token_axes(x: ShardedTensor, lead: Form) -> Tensor:
    missing = sorted(set(lead.token_axes) - set(x.form.token_axes))
    return with_more_token_axes(x, missing) if _lacks_token_axes(x, lead) else x


def _strides_of_result(operands: list[Tensor], kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """The strides of an elementwise result, which decide whether a later `contiguous` or `reshape` copies."""
    with torch._C.DisableTorchFunctionSubclass():
        are_contiguous = all([x.is_contiguous() for x in operands])  # noqa: C419
    if are_contiguous or kwargs.get("memory_format") == torch.contiguous_format:
        return None
    return _strides_of_a_product(*[(x.shape, strides_of(x)) for x in operands])


@lru_cache(maxsize=1024)
def _strides_of_a_product(*layouts: tuple[torch.Size, tuple[int, ...]]) -> tuple[int, ...]:
    return (reduce(torch.mul, [torch.empty_strided(*each, device="meta") for each in layouts]) * 1).stride()


@rule_for("to type type_as float double half bfloat16 long int short char bool byte cfloat cdouble cpu cuda")
def _cast(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda like: like.new_empty(0), (args, kwargs), ShardedTensor)
    if not isinstance(x, ShardedTensor):
        return function(x, *args, **kwargs)
    part = unwrap(x)
    cast = function(part, *args, **kwargs)
    if cast is part or not isinstance(cast, Tensor):  # `x.type()` gives a name
        return x if cast is part else cast
    return wrap(cast, x.form, _strides_of_result([x], kwargs))


@rule_for("tril triu")
def _triangle(function: Function, x: ShardedTensor, diagonal: int = 0) -> Tensor:
    if x.ndim < 2:
        raise NotLocal
    row, column = (part_of(indices_along(axis, x.shape, x.device), x.form) for axis in (x.ndim - 2, x.ndim - 1))
    dropped = column > row + diagonal if function.__name__ == "tril" else column < row + diagonal
    return wrap(unwrap(x).masked_fill(dropped, 0), x.form)
