"""Rules for windows that slide along the tokens: convolutions, pooling and `unfold`.

A result belongs to the rank that holds its window's first token, not counting padding. For each run of its results, a
rank fetches the tokens under their windows. It holds all but the halo already. The runs go end to end through one
call, and the windows that straddle two runs are dropped:

    tokens   a b | c d e f | g h       windows of 3; rank 0 has the outer tokens, and 2 zeros pad each end
    rank 0   0 0 a b   e f g h 0 0  -> 00a 0ab (abe) (bef) efg fgh gh0 h00
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ringspan.schedule.ranges import to_device
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.form import Form
from ringspan.sharded.operands import axes_of, map_tensors, tensors_in
from ringspan.sharded.selector import Selector
from ringspan.sharded.spread import NotLocal, pick
from ringspan.sharded.tensor import ShardedTensor, View, unwrap, wrap, wrap_view
from ringspan.sharded.views import on_meta


class Window(NamedTuple):
    extent: int  # tokens from its first to its last
    stride: int = 1
    before: int = 0  # padding
    after: int = 0
    filling: float = 0


class _Halo:
    """Windows along the last token axis. `spread` is that of the results, of which each sequence has `length`."""

    def __init__(self, form: Form, window: Window) -> None:
        extent, stride, before, after, _ = self._window = window
        tokens = form.token_shape[-1]
        self.length = (before + tokens + after - extent) // stride + 1
        if self.length < 1 or not form.tokens or min(extent, stride) < 1 or min(before, after) < 0:
            raise NotLocal
        starts = torch.arange(self.length, device="cpu") * stride
        owners = form.spread.owners.view(-1, tokens)[:, starts.clamp_max(tokens - 1)]  # [sequences, results]
        is_as_before = (self.length, stride) == (tokens, 1)
        self._source, self.spread = (
            form.spread,
            form.spread if is_as_before else form.spread.with_owners(owners.flatten()),
        )

        # A slot is `stride` tokens. Each result has one, and a run's last result has enough to finish its window.
        ends_a_run = pad(owners.diff() != 0, (0, 1), value=True).flatten()
        slots = 1 + ends_a_run * (math.ceil(extent / stride) - 1)
        results = torch.repeat_interleave(slots)  # for each slot, and likewise:
        offsets = torch.arange(len(results), device="cpu") - (slots.cumsum(0) - slots)[results]
        places = ((results % self.length + offsets) * stride - before)[:, None] + torch.arange(stride, device="cpu")
        inside, slot_owners = places.clamp(0, tokens - 1), owners.flatten()[results]
        self._sources = (inside + (results // self.length * tokens)[:, None]).flatten()
        self._wanted = form.spread.with_owners(slot_owners.repeat_interleave(stride))
        self._is_padding = (inside != places).flatten()[self._wanted.mine]
        self._kept = (offsets[slot_owners == form.spread.ring.transport.rank] == 0).nonzero()[:, 0]

    def slide(self, function: Function, part: Tensor) -> Tensor:
        """`function` runs without padding, from [tokens, ...] to [windows, ...]."""
        runs = self._source.fetch(part, self._sources, self._wanted)
        is_padding = to_device(self._is_padding, part.device).view(-1, *[1] * (part.ndim - 1))
        runs = runs.masked_fill_(is_padding, self._window.filling)
        if not len(runs):  # this rank has no result, but the weights must still get a gradient
            runs = torch.cat([runs, runs.new_zeros(self._window.extent, *runs.shape[1:])])
        return pick(function(runs), self._kept)


def _along_the_last_axis(x: Tensor, window: Window, function: Function) -> Tensor:
    """`function` takes [channels, length] or [batch, channels, length], and adds no padding."""
    if not isinstance(x, ShardedTensor) or x.ndim not in (2, 3) or x.form.token_axes not in ((x.ndim - 1,), (0, 2)):
        raise NotLocal
    halo = _Halo(x.form, window)
    part = halo.slide(lambda runs: function(runs.movedim(0, -1)).movedim(-1, 0), unwrap(x))
    return wrap(part, Form.of((*x.shape[:-2], part.shape[-1], halo.length), x.form.token_axes, halo.spread))


def _one(size: Any) -> int:
    if not isinstance(size, int) and len(size) != 1:
        raise NotLocal
    return size if isinstance(size, int) else size[0]


@rule_for("conv2d conv3d")
def _convolve_images(function: Function, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With a kernel of one pixel it is a linear layer, as in a LoRA of a patch embedding."""
    if kwargs or len(args) != 5 or weight.shape[2:].numel() > 1 or x.ndim != weight.ndim:
        return _within_each_token(function, x, weight, *args, **kwargs)
    bias, stride, padding, _, groups = args
    if (stride, padding, groups) != ((1,) * (x.ndim - 2), (0,) * (x.ndim - 2), 1) or x.shape[1] != weight.shape[1]:
        return _within_each_token(function, x, weight, *args)
    return linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1).contiguous()


@rule_for("conv_transpose1d conv_transpose2d max_pool2d avg_pool2d")
def _within_each_token(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A convolution or pooling whose batch axis is the tokens, so that its windows slide along features."""
    batched_ndim = 2 + next(int(each) for each in function.__name__ if each.isdigit())
    if not isinstance(x, ShardedTensor) or x.form.token_axes != (0,) or x.ndim != batched_ndim:
        raise NotLocal
    if any(isinstance(each, ShardedTensor) for each in tensors_in(args, kwargs)) or kwargs.get("return_indices"):
        raise NotLocal
    args, kwargs = map_tensors(x.form.spread.ring.use, (args, kwargs))
    part = function(unwrap(x), *args, **kwargs)
    return wrap(part, x.form.with_features(part.shape[1:]))


@rule_for("conv1d")
def _convolve(
    function: Function,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if not isinstance(x, ShardedTensor) or isinstance(weight, ShardedTensor) or isinstance(bias, ShardedTensor):
        raise NotLocal
    if x.form.token_axes == (0,):
        return _within_each_token(function, x, weight, bias, stride, padding, dilation, groups)
    extent = (weight.shape[-1] - 1) * _one(dilation) + 1
    if padding == "same" and _one(stride) == 1:
        sides = (extent - 1) // 2, extent // 2
    else:
        sides = (0, 0) if padding == "valid" else (_one(padding), _one(padding))
    weights = map_tensors(x.form.spread.ring.use, (weight, bias))
    window = Window(extent, _one(stride), *sides)
    return _along_the_last_axis(x, window, lambda runs: function(runs, *weights, stride, 0, dilation, groups))


@rule_for("avg_pool1d")
def _average(
    function: Function,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    size, step, side = _one(kernel_size), _one(stride or kernel_size), _one(padding)
    if ceil_mode or (side and not count_include_pad) or 2 * side > size:
        raise NotLocal
    return _along_the_last_axis(x, Window(size, step, side, side), lambda runs: function(runs, size, step))


@rule_for("adaptive_avg_pool1d")
def _average_of_equal_chunks(function: Function, x: Tensor, output_size: Any) -> Tensor:
    chunks = _one(output_size)
    if x.ndim not in (2, 3) or chunks < 1 or x.shape[-1] % chunks:
        raise NotLocal
    return x.unflatten(-1, (chunks, -1)).mean(-1)


@rule_for("max_pool1d")
def _maximum(
    function: Function,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    size, step, side, gaps = _one(kernel_size), _one(stride or kernel_size), _one(padding), _one(dilation)
    if ceil_mode or return_indices or 2 * side > size:
        raise NotLocal
    window = Window((size - 1) * gaps + 1, step, side, side, -math.inf)
    return _along_the_last_axis(x, window, lambda runs: function(runs, size, step, 0, gaps))


@rule_for("unfold")
def _unfold(function: Function, x: ShardedTensor, dimension: int, size: int, step: int) -> Tensor:
    if function is not Tensor.unfold:
        raise NotLocal
    form, (axis,), (result, _) = x.form, axes_of(dimension, x.ndim), on_meta(function, x, dimension, size, step)
    if axis in form.feature_axes:
        selector = Selector(lambda part: part.unfold(form.local_axis(axis), size, step))
        return wrap_view(View(x, selector), Form(tuple(result.shape), form.token_axes, form.spread), result.stride())
    if axis != form.token_axes[-1]:
        raise NotLocal
    halo = _Halo(form, Window(size, step))
    selector = Selector(lambda part: halo.slide(lambda runs: runs.unfold(0, size, step), part), is_read_only=True)
    return wrap_view(View(x, selector), Form.of(result.shape, form.token_axes, halo.spread), result.stride())
