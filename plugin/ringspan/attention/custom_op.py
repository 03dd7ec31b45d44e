"""Running attention inside a `torch.compile` graph as one operator that the compiler does not look into.

A graph break would do for a plain layer, but makes a checkpointed one fall back to eager.

A custom op takes only tensors and numbers, so a Python object reaches it as a *ticket*: a scalar tensor
with the number under which the object is held. A new ticket, unlike a new plan, triggers no recompile.
The forward op records attention's own autograd graph, and hands it to the backward op by ticket too.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_held: dict[int, Any] = {}  # by ticket number
_numbers = itertools.count()


def ticket_for(value: object) -> Tensor:
    """`value` is kept for as long as the ticket is."""
    number = next(_numbers)
    ticket = torch.tensor(number, device="cpu")
    _held[number] = value
    weakref.finalize(ticket.untyped_storage(), _held.pop, number)
    return ticket


def attention_op(function: Tensor, layer: Tensor, settings: list[float], *operands: Tensor) -> Tensor:
    """`function(int(layer), settings, q, k, v, ...)`, where `function` is a ticket. Shaped like q, as wide as v."""
    out, _graph = _forward(function, layer, settings, list(operands))
    return out


@contextmanager
def _own_autograd() -> Iterator[None]:
    """An operator's body runs below autograd. This one records a small graph that no checkpoint sees."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield


@torch.library.custom_op("ringspan::attention", mutates_args=())
def _forward(function: Tensor, layer: Tensor, settings: list[float], operands: list[Tensor]) -> tuple[Tensor, Tensor]:
    with _own_autograd():
        leaves = [x.detach().clone().requires_grad_() for x in operands]  # the compiler reuses their memory
        attend = _held[int(function)]
        out = attend(int(layer), settings, *leaves).contiguous()
    # A checkpoint drops this ticket, and the graph with it; its recompute makes another. The
    # result is a copy because the compiler may reuse its memory, while a kept one must last.
    return out.detach().clone(), ticket_for((out, leaves))


@_forward.register_fake
def _forward_shapes(
    function: Tensor, layer: Tensor, settings: list[float], operands: list[Tensor]
) -> tuple[Tensor, Tensor]:
    q, _, v, *_ = operands
    return q.new_empty(*q.shape[:-1], v.shape[-1]), function.new_empty(())


@torch.library.custom_op("ringspan::attention_backward", mutates_args=())
def _backward(graph: Tensor, grad: Tensor, k_shape: list[int], sinks: list[Tensor]) -> list[Tensor]:
    """`k_shape` and `sinks` only tell the compiler the results' shapes, so that it need not keep q, k and v too."""
    out, leaves = _held[int(graph)]
    return [x.contiguous() for x in torch.autograd.grad(out, leaves, grad)]


@_backward.register_fake
def _backward_shapes(graph: Tensor, grad: Tensor, k_shape: list[int], sinks: list[Tensor]) -> list[Tensor]:
    q_shape, v_shape = (*grad.shape[:-1], k_shape[-1]), (*k_shape[:-1], grad.shape[-1])
    return [*map(grad.new_empty, (q_shape, k_shape, v_shape)), *(x.new_empty(x.shape) for x in sinks)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _function, _layer, _settings, (_q, k, _v, *sinks) = inputs
    _out, graph = output
    ctx.k_shape = list(k.shape)
    ctx.save_for_backward(graph, *sinks)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, None, None, list[Tensor]]:
    graph, *sinks = ctx.saved_tensors
    return None, None, None, _backward(graph, grad, ctx.k_shape, sinks)


_forward.register_autograd(_differentiate, setup_context=_save)
