"""Rules for functions along some axes, such as `softmax`, `cumsum` or `topk`.

Along features, each rank runs the function on its part. Along tokens, an all-to-all first gives each rank all tokens
of 1/cp of the features, so it is still the function itself that runs, and no rank holds more than before:

    [local tokens, features]  ->  [tokens, features / cp]  ->  function  ->  [local tokens, features]
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.sharded.dispatch import RULES, Function, Rule, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.operands import axes_of, lead_of, map_tensors, on_parts, tensors_in
from ringspan.sharded.spread import NotLocal, Spread
from ringspan.sharded.tensor import ShardedTensor, unwrap, wrap

OnAxes = Callable[[Any, list[int]], Any]  # the function, for other operands and other axes


def along_axis(place: int, default: int | None = None, also_tokens: bool = True) -> Rule:
    """The rule for functions whose argument `dim` comes at this place, and whose tensors all have the same axes."""

    def rule(function: Function, *args: Any, **kwargs: Any) -> Any:
        tensors, keyword = tensors_in(*args, *kwargs.values()), "axis" if "axis" in kwargs else "dim"
        lead, given = lead_of(*tensors), args[place] if len(args) > place else kwargs.get(keyword, default)
        axes = axes_of(given, lead.ndim)

        def run(operands: Any, axes: list[int]) -> Any:
            (args, kwargs), dim = operands, axes[0] if isinstance(given, int) else axes
            if len(args) > place:
                return function(*args[:place], dim, *args[place + 1 :], **kwargs)
            return function(*args, **kwargs | {keyword: dim})

        are_tokens = [axis in lead.form.token_axes for axis in axes]
        if not any(are_tokens) and all(x.ndim in (0, lead.ndim) for x in tensors):
            return _along_features(run, (args, kwargs), lead.form, axes)
        if also_tokens and all(are_tokens) and len(tensors) == 1 and not lead.form.is_cheap_to_gather:
            return _along_tokens(run, (args, kwargs), lead, axes)
        raise NotLocal

    return rule


def _along_features(run: OnAxes, operands: Any, form: Form, axes: list[int]) -> Any:
    parts, count = on_parts(form, operands), form.spread.count
    results = run(parts if count else map_tensors(_one_dummy_token, parts), [form.local_axis(axis) for axis in axes])

    def whole(part: Tensor) -> Tensor:
        kept = form if part.ndim == 1 + len(form.feature_axes) else form.without(axes)
        return wrap(part if count else part[:0], kept.with_features(part.shape[1:]))

    return map_tensors(whole, results)


def _one_dummy_token(part: Tensor) -> Tensor:
    """Append a token that is a valid probability or index, because some kernels refuse empty inputs."""
    return torch.cat([part, part.new_full((1, *part.shape[1:]), part.is_floating_point())]) if part.ndim else part


def _along_tokens(run: OnAxes, operands: Any, x: ShardedTensor, axes: list[int]) -> Any:
    form, ring = x.form, x.form.spread.ring
    part = unwrap(x).reshape(form.spread.count, form.features)
    columns = form.spread.split_by_features(pad(part, (0, -form.features % ring.transport.size)))
    columns = columns.view(*form.token_shape, -1)
    results = run(map_tensors(lambda _: columns, operands), list(map(form.token_axes.index, axes)))

    def whole(result: Tensor) -> Tensor:
        dropped = axes if result.ndim < columns.ndim else []
        kept = [axis for axis in range(x.ndim) if axis not in dropped]
        sizes = dict(zip((axis for axis in form.token_axes if axis in kept), result.shape, strict=False))
        by_token = result.reshape(result.shape[:-1].numel(), result.shape[-1])
        spread = form.spread if result.shape[:-1] == form.token_shape else Spread.even(ring, len(by_token))
        shape = [sizes.get(axis, x.shape[axis]) for axis in kept]
        part = spread.split_by_tokens(by_token)[:, : form.features].contiguous()
        return wrap(part, Form.of(shape, map(kept.index, sizes), spread))

    return map_tensors(whole, results)


def _register(names: str, place: int, default: int | None = None) -> None:
    RULES.update(dict.fromkeys(names.split(), along_axis(place, default)))


_register("argmax argmin cumsum cumprod cummax cummin logcumsumexp prod median nanmedian nansum nanmean", 1)
_register("softmin count_nonzero", 1)
_register("sort argsort glu mode", 1, default=-1)
_register("topk kthvalue fft_fft fft_ifft fft_rfft fft_irfft", 2, default=-1)


@rule_for("cosine_similarity")
def _cosine(function: Function, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Cosine similarity, whose operands broadcast, as when hidden states are compared with one direction."""
    x1, x2 = (x[(None,) * (max(x1.ndim, x2.ndim) - x.ndim)] for x in (x1, x2))
    return along_axis(2, default=1)(function, x1, x2, *args, **kwargs)
