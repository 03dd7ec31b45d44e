"""Rules that reduce over tokens: sums, losses and counts. Each rank reduces its own, and little is sent."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.host_copies import late_check
from ringspan.sharded.along_axis import along_axis
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.operands import axes_of, lead_of
from ringspan.sharded.per_token import elementwise
from ringspan.sharded.spread import NotLocal, sum_into
from ringspan.sharded.tensor import ShardedTensor, all_plain, part_of, unwrap, wrap
from ringspan.sharded.views import with_more_token_axes

_over_features = along_axis(1)


@rule_for("sum mean")
def _sum(
    function: Function, x: ShardedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None, **others: Any
) -> Tensor:
    form, dim, keepdim = x.form, others.pop("axis", dim), others.pop("keepdims", keepdim)
    axes = list(range(x.ndim)) if dim is None else axes_of(dim, x.ndim)
    if others or not axes or not (x.is_floating_point() or function.__name__ == "sum"):
        raise NotLocal
    if not set(axes) & set(form.token_axes):
        return _over_features(function, x, axes, keepdim, dtype=dtype)

    dtype = dtype or (torch.sum if function.__name__ == "sum" else torch.mean)(x.new_zeros(1)).dtype  # as autocast says
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    part, local_axes = unwrap(x), [form.local_axis(axis) for axis in axes if axis in form.feature_axes]
    ring, count = form.spread.ring, math.prod(form.shape[axis] for axis in axes) if function.__name__ == "mean" else 1
    if set(form.token_axes) <= set(axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(form.shape)]
        total = ring.sum(part.sum([0, *local_axes], keepdim=True, dtype=wide)).view(shape)
    elif 0 in form.shape:
        raise NotLocal
    else:
        part = part.sum(local_axes, keepdim=True, dtype=wide) if local_axes else part.to(wide)
        summed, groups = form.reduced(axes)
        if ring.few or summed.is_cheap_to_gather:  # as for the mean of each sequence
            total = summed.unfolded(ring.sum(sum_into(part, groups[form.spread.mine], summed.tokens)))
        else:  # as for that of each chunk, or of a token's experts
            total = wrap(form.spread.add_up(part, groups, summed.spread), summed)
    total = total if count == 1 else total / count
    return (total if keepdim else total.squeeze(axes)).to(dtype, copy=True)


def _arguments(function: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a loss in `torch.nn.functional`, by name."""
    if not inspect.isfunction(function):  # `torch.kl_div` and its like, which take other arguments
        raise NotLocal
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given.pop("size_average", None) is not None or given.pop("reduce", None) is not None:
        raise NotLocal
    return given


@rule_for("cross_entropy nll_loss")
def _class_loss(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    given = _arguments(function, args, kwargs)
    scores, target, reduction, weight = given.pop("input"), given.pop("target"), given.pop("reduction"), given["weight"]
    if not isinstance(scores, ShardedTensor) or scores.ndim < 2 or reduction not in ("none", "sum", "mean"):
        raise NotLocal
    if scores.form.features != scores.shape[1]:  # such as several heads for each token
        scores = with_more_token_axes(scores, [axis for axis in scores.form.feature_axes if axis != 1])
    form, classes, is_distribution = scores.form, scores.shape[1], target.is_floating_point()
    each_token = form.without([1])
    if (
        1 in form.token_axes
        or form.features != classes
        or target.shape != (form if is_distribution else each_token).shape
    ):
        raise NotLocal
    count: Tensor | int = form.tokens
    if is_distribution:
        local_target = part_of(target, form).reshape(form.spread.count, classes)
    else:
        target = target.full_tensor() if isinstance(target, ShardedTensor) else target
        is_scored, asked = target != given["ignore_index"], target
        target = target.where(~is_scored, target.clamp(0, classes - 1))  # a bad one must not fail on its rank alone
        count = is_scored.sum() if weight is None else (weight[target * is_scored] * is_scored).sum()
        local_target = each_token.cut(target).flatten()

    given["weight"] = None if weight is None else form.spread.ring.use(weight)
    losses = function(unwrap(scores).reshape(len(local_target), classes), local_target, **given, reduction="none")
    if not is_distribution and asked.numel():
        losses = _checked(losses, asked * is_scored, classes)
    if reduction == "none":
        return wrap(losses, each_token).full_tensor()
    total = form.spread.ring.sum(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)))
    return (total / count if reduction == "mean" else total).to(losses.dtype)


def _checked(losses: Tensor, targets: Tensor, classes: int) -> Tensor:
    """`losses`, or an error on all ranks for a bad target. On a GPU the loss is NaN until the backward raises."""

    def check(extremes: Tensor) -> None:
        if outside := [target for target in extremes.tolist() if not 0 <= target < classes]:
            raise IndexError(f"Target {outside[0]} is out of bounds.")

    extremes = torch.stack(targets.aminmax())
    if not losses.requires_grad:
        check(extremes)
        return losses
    losses = losses.masked_fill((extremes[0] < 0) | (extremes[1] >= classes), torch.nan)
    losses.register_hook(late_check(extremes, check))
    return losses


@rule_for("kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
def _elementwise_loss(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    given = _arguments(function, args, kwargs)
    reduction, reductions = (
        given.pop("reduction"),
        ["none", "sum", "mean", *["batchmean"] * (function.__name__ == "kl_div")],
    )
    is_weighted_mean = given.get("weight") is not None and function.__name__ in ("mse_loss", "l1_loss")
    if reduction not in reductions or is_weighted_mean or given["input"].shape != given["target"].shape:
        raise NotLocal
    losses = elementwise(function, **given, reduction="none")
    if reduction == "none":
        return losses
    total = _sum(torch.mean if reduction == "mean" else torch.sum, losses)
    return total / len(losses) if reduction == "batchmean" else total


@rule_for("cosine_embedding_loss")
def _cosine_loss(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    given = _arguments(function, args, kwargs)
    first, second, target, reduction = (given.pop(name) for name in ("input1", "input2", "target", "reduction"))
    form = lead_of(first, second, target).form
    if form.token_axes != (0,) or not first.shape == second.shape == form.shape == (*target.shape, form.features):
        raise NotLocal
    each_token = form.without([1])
    losses = function(
        part_of(first, form), part_of(second, form), part_of(target, each_token), **given, reduction="none"
    )
    whole = wrap(losses, each_token).full_tensor()
    return whole if reduction == "none" else getattr(whole, reduction)()


@rule_for("ctc_loss")
def _ctc_loss(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    """It scans all frames in order, with a table of its own for each frame and target. So a gather is no detour."""
    return function(*all_plain(args), **all_plain(kwargs))


@rule_for("histc")
def _histogram(function: Function, x: ShardedTensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:  # the range would be that of this rank's values
        raise NotLocal
    return x.form.spread.ring.sum(function(unwrap(x), bins, min, max))


@rule_for("bincount")
def _count(function: Function, x: ShardedTensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is not None or x.ndim != 1 or not x.numel() or int(x.min()) < 0:
        raise NotLocal
    return x.form.spread.ring.sum(function(unwrap(x).flatten(), minlength=max(minlength, int(x.max()) + 1)))


@rule_for("scatter_add_", edits=True)
def _add_up(function: Function, totals: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add` into a plain vector, as a router's loss counts each expert's tokens."""
    if (
        isinstance(totals, ShardedTensor)
        or totals.ndim != 1
        or index.shape != src.shape
        or index.ndim != 1
        or not index.numel()
    ):
        raise NotLocal
    form = lead_of(index, src).form
    places, values = part_of(index, form).flatten(), part_of(src, form).flatten()
    inside = places.clamp(0, len(totals) - 1)
    share = torch.zeros_like(totals).scatter_add(dim, inside, values)
    # A place outside must fail on every rank, so that travels with the sum. Reading it would stall a GPU.
    summed = form.spread.ring.sum(torch.cat([share, (inside != places).any()[None].to(share.dtype)]))
    torch._assert_async(summed[-1] == 0, f"An index is out of bounds for dimension 0 with size {len(totals)}.")
    return totals.add_(summed[:-1])
