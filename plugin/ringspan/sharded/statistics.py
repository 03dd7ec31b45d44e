"""Rules for statistics over tokens, and for what normalises by them. All are built from sums and maxima.

Only a few numbers for each sequence and feature travel. Half precision is widened first, as torch's kernels do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ringspan.schedule.ranges import to_device
from ringspan.sharded.along_axis import along_axis
from ringspan.sharded.dispatch import Function, Rule, name_of, rule_for
from ringspan.sharded.operands import axes_of, map_tensors, tensors_in
from ringspan.sharded.per_token import elementwise
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, unwrap


def _over_tokens(names: str, place: int, default: int | None = None) -> Callable[[Rule], Rule]:
    """For `statistic(name, x, axes, *other arguments)`, which keeps all axes. `place` is that of the argument `dim`."""

    def register(statistic: Rule) -> Rule:
        over_features = along_axis(place, default)

        @rule_for(names)
        def rule(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            dim = args[place - 1] if len(args) >= place else kwargs.get("dim", kwargs.get("axis", default))
            axes = list(range(x.ndim)) if dim is None else axes_of(dim, x.ndim)
            if not isinstance(x, ShardedTensor) or (function is torch.linalg.norm and len(axes) != 1):
                raise NotLocal  # that may be a matrix norm
            if not set(axes) & set(x.form.token_axes):
                return over_features(function, x, *args, **kwargs)
            if x.form.tokens <= x.form.spread.ring.rows or 0 in x.shape or x.is_complex() or tensors_in(args, kwargs):
                raise NotLocal
            # A tiny plain call raises the plain errors, and tells the results' dtypes and whether they keep their axes.
            samples = function(x.new_ones([min(size, 2) for size in x.shape]), *args, **kwargs)
            values = iter(tensors_in(statistic(name_of(function), x, axes, *args, **kwargs)))

            def like(sample: Tensor) -> Tensor:
                value = next(values).to(sample.dtype)
                return value if sample.ndim == x.ndim else value.squeeze(axes).clone()

            return map_tensors(like, samples)

        return rule

    return register


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _extreme(x: Tensor, axes: list[int], name: str) -> Tensor:
    """`amax` or `amin`, without a gradient."""
    reduce = getattr(torch, name)
    if not isinstance(x, ShardedTensor):
        return reduce(x.detach(), axes, keepdim=True)
    form, part = x.form, unwrap(x).detach()
    if local_axes := [form.local_axis(axis) for axis in axes if axis in form.feature_axes]:
        part = reduce(part, local_axes, keepdim=True)
    shape = [1 if axis in axes else size for axis, size in enumerate(form.shape)]
    if set(form.token_axes) <= set(axes):
        mine = reduce(part, 0, keepdim=True) if len(part) else part
        return reduce(form.spread.one_for_each_holder().gather(mine), 0).view(shape)
    reduced, groups = form.reduced(axes)
    if not local_axes and not reduced.is_cheap_to_gather:  # as when chunks of tokens are pooled
        return along_axis(1)(reduce, x.detach(), axes, keepdim=True)

    def by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
        index = to_device(rows, values.device).view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        return values.new_zeros(count, *values.shape[1:]).scatter_reduce_(0, index, values, name, include_self=False)

    held, labels, places = form.spread.by_group(groups)
    return reduced.unfolded(by_row(held.gather(by_row(part, places, held.count)), labels, reduced.tokens))


class _WithValue(torch.autograd.Function):
    """`value`, with the gradient of `x`, which equals it but for rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@_over_tokens("amax amin aminmax", place=1)
def _extremes(name: str, x: Tensor, axes: list[int], *_: Any, **__: Any) -> list[Tensor]:
    results = []
    for kind in ("amin", "amax") if name == "aminmax" else ("amax" if name.endswith("max") else "amin",):
        value = _extreme(x, axes, kind)
        if x.requires_grad and torch.is_grad_enabled():  # ties share it equally
            is_tied = x == value
            value = _WithValue.apply(x.where(is_tied, 0).sum(axes, True) / is_tied.sum(axes, True), value)
        results.append(value)
    return results


@rule_for("max min")
def _max(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensors_in(args, kwargs):
        return elementwise(function, x, *args, **kwargs)
    return (along_axis(1) if args or kwargs else _extremes)(function, x, *args, **kwargs)


@_over_tokens("any all _is_any_true _is_all_true", place=1)
def _truth(name: str, x: Tensor, axes: list[int], *_: Any, **__: Any) -> Tensor:
    return _extreme(x.bool().byte(), axes, "amax" if "any" in name else "amin")


@rule_for("equal allclose")
def _equal(function: Function, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> bool:
    if function.__name__ == "allclose":
        return bool(torch.isclose(a, b, *args, **kwargs).all())
    return a.shape == b.shape and bool((a == b).all())


def exponentials(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """`exp(x - top)` and `top`, which is the highest value, or 0 where that is infinite."""
    top = x.detach().amax(axes, keepdim=True).nan_to_num(0, 0, 0)
    return (x - top).exp(), top


@_over_tokens("logsumexp softmax log_softmax", place=1)
def _softmax(name: str, x: Tensor, axes: list[int], *args: Any, **kwargs: Any) -> Tensor:
    if name != "logsumexp" and len(axes) > 1:  # it was given no `dim`
        raise NotLocal
    dtype = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)), x.dtype)
    x = widened(x.to(dtype))
    terms, top = exponentials(x, axes)
    total = terms.sum(axes, keepdim=True)
    if name == "softmax":
        return terms / total
    return total.log() + top if name == "logsumexp" else x - top - total.log()


def _root(x: Tensor, degree: float) -> Tensor:
    """`x ** (1 / degree)`, with a gradient of 0 at 0, as torch's norms have."""
    return (x.where(x != 0, 1) ** (1 / degree)).where(x != 0, 0)


@_over_tokens("norm vector_norm", place=2)
def _norm(name: str, x: Tensor, axes: list[int], *args: Any, **kwargs: Any) -> Tensor:
    order = args[0] if args else kwargs.get("p", kwargs.get("ord"))
    order = 2 if order in (None, "fro") else order
    if order == math.inf:
        return x.abs().amax(axes, keepdim=True)
    if isinstance(order, str) or order < 1:
        raise NotLocal
    return _root((widened(x.to(kwargs.get("dtype") or x.dtype)).abs() ** order).sum(axes, keepdim=True), order)


@_over_tokens("var std var_mean std_mean", place=1)
def _variance(name: str, x: Tensor, axes: list[int], *args: Any, **kwargs: Any) -> list[Tensor]:
    correction = kwargs.get("correction", args[1] if len(args) > 1 else kwargs.get("unbiased"))
    x = widened(x)
    mean, count = x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    variance = (x - mean).square().sum(axes, keepdim=True) / max(0, count - (1 if correction is None else correction))
    return [_root(variance, 2) if name.startswith("std") else variance, mean]


@rule_for("normalize")
def _normalize(
    function: Function, x: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return x / x.norm(p, dim, keepdim=True).clamp_min(eps)


def _affine(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """Normalise x, then scale and shift its channels, which lie along axis 1."""
    shape = -1, *[1] * (x.ndim - 2)
    y = (widened(x) - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


@rule_for("batch_norm")
def _batch_norm(
    function: Function,
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if function is not F.batch_norm or x.ndim < 2 or (count := x.numel() // max(1, x.shape[1])) < 2:
        raise NotLocal
    if not training:
        mean, variance = (each.view(-1, *[1] * (x.ndim - 2)) for each in (running_mean, running_var))
        return _affine(x, mean, variance, weight, bias, eps)
    variance, mean = torch.var_mean(widened(x), [0, *range(2, x.ndim)], correction=0, keepdim=True)
    for running, new in (running_mean, mean), (running_var, variance * count / (count - 1)):
        if running is not None:
            running.data.lerp_(new.detach().flatten().to(running.dtype), momentum)
    return _affine(x, mean, variance, weight, bias, eps)


@rule_for("group_norm")
def _group_norm(
    function: Function, x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    if function is not F.group_norm or x.ndim < 2 or x.shape[1] % groups:
        raise NotLocal
    by_group = widened(x).unflatten(1, (groups, -1))
    statistics = torch.var_mean(by_group, list(range(2, by_group.ndim)), correction=0, keepdim=True)
    variance, mean = (each.squeeze(2).repeat_interleave(x.shape[1] // groups, 1) for each in statistics)
    y = _affine(widened(x), mean, variance, weight, bias, eps)
    return y if x.is_cuda and torch.is_autocast_enabled("cuda") else y.to(x.dtype)
