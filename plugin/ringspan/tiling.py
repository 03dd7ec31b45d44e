"""Running a function of single tokens on a tile of them at a time, forward and backward.

Only the inputs are kept. The backward runs each tile again, so whatever the function does, and
whatever is done to its result, is differentiated exactly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states


def in_tiles(function: Callable[..., Tensor], inputs: Sequence[Tensor], size: int, axis: int = 0) -> Tensor:
    """`function(*inputs)`, on `size` tokens of `axis` at a time. All tiles must use the same weights.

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


class _Replay:
    """A function, and the autocast and random state that it first ran in."""

    def __init__(self, function: Callable[..., Tensor], size: int, axis: int, like: Tensor) -> None:
        self.function, self.size, self.axis = function, size, axis
        self._device = kind = "cpu" if like.is_meta else like.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._host_state, self._device_states = torch.get_rng_state(), get_device_states(like)

    def split(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        return list(zip(*(x.detach().split(self.size, self.axis) for x in tensors), strict=True))

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        with torch.random.fork_rng(self._device_states[0], device_type=self._device):
            torch.set_rng_state(self._host_state)
            set_device_states(*self._device_states, device_type=self._device)
            yield

    def __call__(self, *tile: Tensor) -> Tensor:
        with torch.enable_grad(), torch.autocast(self._device, *self._autocast):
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
        replay, inputs, weights = ctx.replay, ctx.saved_tensors, ctx.weights
        dinputs = {i: torch.zeros_like(x) for i, x in enumerate(inputs) if ctx.needs_input_grad[3 + i]}
        sums: dict[int, Tensor] = {}

        def add_tile(tile: Sequence[Tensor], tile_grad: Tensor, places: Sequence[Tensor], alone: bool) -> None:
            wanted = [*(tile[i].requires_grad_() for i in dinputs), *weights]
            shares = torch.autograd.grad(replay(*tile), wanted, tile_grad, materialize_grads=True)
            for place, share in zip(places, shares, strict=False):
                place.copy_(share)
            for i, share in enumerate(shares[len(places) :]):
                wide = share.dtype if alone else torch.promote_types(share.dtype, torch.float32)
                sums[i] = sums[i].add_(share) if i in sums else share.to(wide).contiguous()

        tiles, grads = replay.split(inputs), replay.split([grad, *dinputs.values()])
        with replay.same_draws(), _without_tensor_hooks(weights):
            for tile, (tile_grad, *places) in zip(tiles, grads, strict=True):
                add_tile(tile, tile_grad, places, alone=len(tiles) == 1)
        dweights = [sums.pop(i).to(weight.dtype) for i, weight in enumerate(weights)]
        return None, None, None, *map(dinputs.get, range(len(inputs))), *dweights


def _leaves(result: Tensor) -> list[Tensor]:
    """The trainable tensors that `result` was computed from, whichever module owns them."""
    nodes = [result.grad_fn] if result.grad_fn else []
    for node in nodes:  # the list grows as it is read
        for parent, _ in node.next_functions:
            if parent is not None and parent not in nodes:
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextmanager
def _without_tensor_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """A hook from `register_hook` must see the whole gradient, once, and not each tile's share as well."""
    hooks = [(live, live.copy()) for weight in weights if (live := weight._backward_hooks)]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)
