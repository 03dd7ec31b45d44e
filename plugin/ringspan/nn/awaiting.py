"""Plain tensors around a layer that torch's tensor parallelism has split.

Its collectives return an `AsyncCollectiveTensor`, which waits for the transfer at its first torch operator. A kernel in
Triton, such as a norm from Liger or the hub, goes round that and finds no memory. Waiting at once loses nothing,
because the next layer needs the result. On a GPU it is the stream that waits, and not the host.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def await_transfers(layer: nn.Module, in_backward: bool) -> None:
    """Make a layer await its output's collective, and with `in_backward` that of its input's gradient."""
    layer.register_forward_hook(_await_output)
    if in_backward:
        layer.register_forward_pre_hook(_await_gradient, prepend=True)


def _await_output(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return _Awaited.apply(output) if isinstance(output, AsyncCollectiveTensor) else output


def _await_gradient(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _Awaited.apply(args[0]), *args[1:]


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _plain(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _plain(grad)


def _plain(x: Tensor) -> Tensor:
    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x
