"""Rules for layers with weights, and for other products. A plain operand's gradient is summed over the ring."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.operands import axes_of, map_tensors, tensors_in
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, all_plain, unwrap, wrap


def _with_weights(function: Function, x: Tensor, last_axes: int, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A layer that reads this many of the last axes, and whose other tensors are weights."""
    if not isinstance(x, ShardedTensor) or any(isinstance(each, ShardedTensor) for each in tensors_in(args, kwargs)):
        raise NotLocal
    form, use = x.form, x.form.spread.ring.use
    if last_axes > x.ndim or (form.token_axes and form.token_axes[-1] >= x.ndim - last_axes):
        raise NotLocal
    part = function(unwrap(x), *map_tensors(use, args), **map_tensors(use, kwargs))
    form = form if part.ndim > len(form.feature_axes) else form.without([x.ndim - 1])  # a vector for a weight
    return wrap(part, form.with_features(part.shape[1:]))


@rule_for("layer_norm rms_norm")
def _norm(function: Function, x: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _with_weights(function, x, len(normalized_shape), (normalized_shape, *args), kwargs)


@rule_for("linear")
def _linear(function: Function, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    try:
        return _with_weights(function, x, 1, (weight, bias), {})
    except NotLocal:
        product = x @ weight.t()
        return product if bias is None else product + bias.to(product.dtype)


@rule_for("fake_quantize_per_tensor_affine bucketize isin")
def _elementwise_with_weights(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _with_weights(function, x, 0, args, kwargs)


@rule_for("fake_quantize_per_channel_affine")
def _quantize_channels(function: Function, x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> Tensor:
    (axis,) = axes_of(axis, x.ndim)
    if not isinstance(x, ShardedTensor) or axis in x.form.token_axes:
        raise NotLocal
    return _with_weights(function, x, 0, (scale, zero, x.form.local_axis(axis), *limits), {})


@rule_for("cdist")
def _distances(function: Function, x: Tensor, codebook: Tensor, **options: Any) -> Tensor:
    if codebook.ndim > x.ndim or codebook.shape[:-2].numel() != 1 or min(x.ndim, codebook.ndim) < 2:
        raise NotLocal
    return _with_weights(function, x, 1, (codebook.flatten(0, -2),), options)


@rule_for("prelu")
def _prelu(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    if weight.numel() == 1:
        return _with_weights(function, x, 0, (weight,), {})
    if not isinstance(x, ShardedTensor) or 1 not in x.form.feature_axes:
        raise NotLocal
    channels = x.form.local_axis(1)
    return _with_weights(
        lambda part, w: function(part.movedim(channels, 1), w).movedim(1, channels), x, 0, (weight,), {}
    )


@rule_for("matmul __matmul__ mm bmm mv")
def _matmul(function: Function, left: Tensor, right: Tensor) -> Tensor:
    needed = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1)}.get(function.__name__, (left.ndim, right.ndim))
    if needed != (left.ndim, right.ndim) or 0 in needed or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise NotLocal
    right_is_a_weight = not isinstance(right, ShardedTensor) and right.ndim <= 2
    if right_is_a_weight and isinstance(left, ShardedTensor) and left.ndim - 1 not in left.form.token_axes:
        return _with_weights(torch.matmul, left, 1, (right,), {})
    rows, columns = "i" * (left.ndim > 1), "k" * (right.ndim > 1)
    dtype = torch.matmul(left.new_zeros(1, 1), right.new_zeros(1, 1)).dtype  # as autocast says
    return torch.einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", left.to(dtype), right.to(dtype)).to(dtype)


@rule_for("addmm baddbmm")
def _addmm(function: Function, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if function.__name__ == "addmm" and bias.ndim == 1 and left.ndim == right.ndim == 2 and beta == alpha == 1:
        return torch.nn.functional.linear(left, right.T, bias)
    product = (torch.mm if function.__name__ == "addmm" else torch.bmm)(left, right) * alpha
    return product + bias.to(product.dtype) * beta if beta else product


@rule_for("_grouped_mm grouped_mm_fallback")
def _grouped(function: Function, x: Tensor, weights: Tensor, offs: Tensor, **options: Any) -> Tensor:
    """Tokens sorted by their expert. `offs` says where each expert's end, so a rank counts its own before each end."""
    if not isinstance(x, ShardedTensor) or x.form.token_axes != (0,) or (x.ndim, weights.ndim) != (2, 3):
        raise NotLocal
    ends = torch.searchsorted(x.form.coordinates(x.device)[0], all_plain(offs).long()).to(offs.dtype)

    def multiply(part: Tensor, weights: Tensor, **options: Any) -> Tensor:
        if len(part):
            return function(part, weights, offs=ends, **options)
        return function(pad(part, (0, 0, 0, 1)), weights, offs=ends + 1, **options)[:0]  # a kernel needs a token

    return _with_weights(multiply, x, 1, (weights,), options)
