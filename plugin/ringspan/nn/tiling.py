"""Running a function of single tokens on a tile of them at a time, forward and backward.

Autograd runs on each tile, so whatever the function does, and whatever is done to its result, is
differentiated exactly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import get_device_states, set_device_states


def in_tiles(function: Callable[..., Tensor], inputs: Sequence[Tensor], size: int | list[int], axis: int = 0) -> Tensor:
    """`function(*inputs)`, on `size` tokens of `axis` at a time. A list gives each tile a size of its own.

    All tiles must use the same weights. Only the inputs are kept, and the backward runs each tile again.
    Each weight gets one gradient, summed in fp32, so DDP, FSDP and ZeRO never learn of the tiles.
    """
    replay = _Replay(function, size, axis, inputs[0])
    tiles = replay.split(inputs)
    with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # this graph only shows the weights
        first = function(*(x.detach() for x in tiles[0]))
    shape = (*first.shape[:axis], inputs[0].shape[axis], *first.shape[axis + 1 :])
    # The inputs are saved before the other tiles run, so that a checkpoint's recompute can stop here.
    result = _Tiled.apply(replay, lambda: first.new_empty(shape), len(inputs), *inputs, *_leaves(first))
    with torch.no_grad():
        for number, place in enumerate(result.detach().split(size, axis)):
            place.copy_(function(*tiles[number]) if number else first)
    return result


def sum_in_tiles(function: Callable[..., Tensor], inputs: Sequence[Tensor], size: int) -> Tensor:
    """The sum of `function`, a scalar or a short vector, over tiles of the first axis.

    Whatever is done to a scalar only scales its gradients, so they are worked out now, and no tile runs twice. The same
    holds for a vector whose entries are all scaled alike. If they are not, the backward runs the tiles again.
    """
    replay = _Replay(function, size, 0, inputs[0])
    # Hooks of a caller's checkpointing or offloading are not meant for these short-lived graphs.
    with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        weights = _leaves(function(*(x[:1].detach() for x in inputs)))
        if not weights and not any(x.requires_grad for x in inputs):
            return torch.stack([function(*tile) for tile in replay.split(inputs)]).sum(0)
        results, grads = _differentiate(replay, inputs, [x.requires_grad for x in inputs], weights, None)
    return _Scaled.apply(torch.stack(results).sum(0), grads, replay, len(inputs), *inputs, *weights)


class _Replay:
    """A function, and the autocast and random state that it first ran in."""

    def __init__(self, function: Callable[..., Tensor], size: int | list[int], axis: int, like: Tensor) -> None:
        self.function, self.size, self.axis = function, size, axis
        self.device = kind = "cpu" if like.is_meta else like.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._host_state, self._device_states = torch.get_rng_state(), get_device_states(like)

    def split(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        return list(zip(*(x.detach().split(self.size, self.axis) for x in tensors), strict=True))

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        with torch.random.fork_rng(self._device_states[0], device_type=self.device):
            torch.set_rng_state(self._host_state)
            set_device_states(*self._device_states, device_type=self.device)
            yield

    def __call__(self, *tile: Tensor) -> Tensor:
        with torch.enable_grad(), torch.autocast(self.device, *self._autocast):
            return self.function(*tile)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, allocate: Callable[[], Tensor], count: int, *tensors: Tensor) -> Tensor:
        ctx.replay, ctx.weights = replay, tensors[count:]
        ctx.save_for_backward(*tensors[:count])
        return allocate()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        replay, inputs = ctx.replay, ctx.saved_tensors
        with replay.same_draws():
            _, grads = _differentiate(replay, inputs, ctx.needs_input_grad[3:], ctx.weights, grad)
        return None, None, None, *grads


class _Scaled(torch.autograd.Function):
    """A result whose gradients are known already, but for a scale."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, grads: list[Any], replay: _Replay, count: int, *tensors: Tensor) -> Tensor:
        ctx.again, ctx.count = (replay, tensors[count:]) if total.ndim else None, len(grads)
        ctx.save_for_backward(*grads, *tensors[: count * total.ndim])
        return total.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        saved, scale = ctx.saved_tensors, scales.flatten()[0]
        if ctx.again and not bool((scales == scale).all()):
            replay, weights = ctx.again
            with replay.same_draws():
                wanted = ctx.needs_input_grad[4:]
                _, grads = _differentiate(replay, saved[ctx.count :], wanted, weights, None, scales)
            return None, None, None, None, *grads
        grads = [grad if grad is None else grad.clone() for grad in saved[: ctx.count]]
        for grad in grads:
            if grad is not None:  # a scale with no axis would be rounded to the gradient's dtype
                (grad.to_local() if isinstance(grad, DTensor) else grad).mul_(scale.reshape(1))
        return None, None, None, None, *grads


def _differentiate(
    replay: _Replay,
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    weights: Sequence[Tensor],
    grad: Tensor | None,
    scales: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The gradients of the inputs and weights. Without `grad`, they are those of the tiles' results times `scales`."""
    dinputs = {i: torch.zeros_like(x) for i, x in enumerate(inputs) if wanted[i]}
    tiles, scalars = replay.split(inputs), []
    sums: dict[int, Tensor] = {}

    def add_tile(number: int, tile: Sequence[Tensor]) -> None:
        def part(whole: Tensor) -> Tensor:
            return whole.split(replay.size, replay.axis)[number]

        leaves = [*(tile[i].requires_grad_() for i in dinputs), *weights]
        result = replay(*tile)
        if grad is None:
            scalars.append(result.detach())
        with torch.autocast(replay.device, enabled=False):
            upstream = part(grad) if grad is not None else torch.ones_like(result) if scales is None else scales
            shares = torch.autograd.grad(result, leaves, upstream, materialize_grads=True)
        for whole, share in zip(dinputs.values(), shares, strict=False):
            part(whole).copy_(share)
        for i, share in enumerate(shares[len(dinputs) :]):
            wide = share.dtype if len(tiles) == 1 else torch.promote_types(share.dtype, torch.float32)
            sums[i] = sums[i].add_(share) if i in sums else share.to(wide).contiguous()

    with without_tensor_hooks(weights):
        for number, tile in enumerate(tiles):
            add_tile(number, tile)
    dweights = [sums.pop(i).to(weight.dtype) for i, weight in enumerate(weights)]
    return scalars, [*map(dinputs.get, range(len(inputs))), *dweights]


def _leaves(result: Tensor) -> list[Tensor]:
    """The trainable tensors that `result` was computed from, whichever module owns them."""
    nodes = [result.grad_fn] if result.grad_fn else []
    for node in nodes:  # the list grows as it is read
        for parent, _ in node.next_functions:
            if parent is not None and parent not in nodes:
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextmanager
def without_tensor_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """Suspend `register_hook` hooks, which must see the full gradient once, and not each tile's share too."""
    hooks = [(live, live.copy()) for weight in weights if (live := weight._backward_hooks)]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)
