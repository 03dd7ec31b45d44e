"""Averaging gradients over ranks that did not all use the same weights.

DDP, FSDP and ZeRO expect every rank to bring a gradient for every weight. On a ring that fails more often than
usual: a rank's few tokens may miss an expert, and a replica may have no image. Such a rank must bring zeros. But a
weight that *no* rank used must end with no gradient, as in one process, or the optimizer's weight decay moves it.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable

from ringspan.comm.timeline import waiting
from ringspan.nn.gathering import OneCall
from ringspan.nn.optimizer_check import check_each_step

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Averaging:
    """Supplies zero gradients for unused weights, where the caller or ZeRO averages the gradients."""

    brings_zeros_in_the_graph = True

    def __init__(self) -> None:
        self._zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def stand_in(self, zero: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The scalar `zero` again. Where it is added to a result, each of `weights` is sure to get a gradient."""
        return _ZeroGradients.apply(self, zero, *weights)

    def watch(self, outputs: Any) -> None:
        """Take note of a forward's outputs, through which a backward will come."""

    def watching_inside(self, modules: Sequence[nn.Module]) -> AbstractContextManager[Any]:
        """Around a forward whose code may keep any tensor of these modules, and start a backward from that alone."""
        return nullcontext()

    def enter_part(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments | None:
        """Before a submodule is called by hand. Returns the arguments for it, or None if the root is running."""
        return args, kwargs

    @torch.compiler.disable
    def leave_part(self, outputs: Any) -> None:
        self.watch(outputs)

    def weight_at(self, module: nn.Module, name: str) -> Tensor:
        """A module's weight, as the optimizer holds it."""
        return module._parameters[name]  # type: ignore[return-value]

    def zeros_for(self, weight: Tensor) -> Tensor:
        """Zeros that take no memory."""
        if type(weight.data) is not Tensor:  # a DTensor's gradient must be one too
            return torch.zeros_like(weight)
        zero = self._zeros.setdefault((weight.dtype, weight.device), weight.new_zeros(()))
        return zero.expand(weight.shape)

    def is_stand_in(self, grad: Tensor) -> bool:
        """Whether nothing was added to the zeros from `zeros_for`."""
        zero = self._zeros.get((grad.dtype, grad.device))
        return zero is not None and type(grad) is Tensor and grad.data_ptr() == zero.data_ptr()


def tensors_in_graph(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The results with a gradient in a forward's outputs, also in a mapping or an object that torch does not open."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        # An edit in place drops the hooks of a view, but not those of its base.
        yield from [x for x in (value._base, value) if x is not None and x.grad_fn is not None][:1]
    elif isinstance(value, dict | list | tuple):
        # Through the built-in type, because a subclass may compute an entry when it is read.
        for each in dict.values(value) if isinstance(value, dict) else value:
            yield from tensors_in_graph(each, seen)
    elif not callable(value) and isinstance(attributes := getattr(value, "__dict__", None), dict):
        for name, each in attributes.items():
            if not name.startswith("_"):
                yield from tensors_in_graph(each, seen)


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, averaging: Averaging, zero: Tensor, *weights: Tensor) -> Tensor:
        ctx.zeros = [averaging.zeros_for(weight) for weight in weights]
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *ctx.zeros


class OptionalCall(OneCall):
    """Around modules that only some ranks call, such as experts or a vision encoder. To the others, all seem to.

    Their stand-in is made first, so the backward reaches it last. Then the gradients are all complete at one moment
    and in one order, whether or not this rank had real ones. ZeRO reduces them in that order.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        holders: Sequence[nn.Module],
        averaging: Averaging,
        device: torch.device,
        passes_gradient: bool = False,
    ) -> None:
        """`modules` are gathered. `holders` are those and any others whose own weights may go unused."""

        def trainable() -> list[Tensor]:
            weights = (weight for module in holders for weight in module.parameters(recurse=False))
            return [weight for weight in dict.fromkeys(weights) if weight.requires_grad]

        # Frozen weights are gathered for the backward too, if a gradient passes through them to an earlier layer.
        self._in_graph = torch.is_grad_enabled() and (passes_gradient or bool(trainable()))
        super().__init__(modules, torch.zeros((), device=device, requires_grad=self._in_graph))
        if self._in_graph:  # the weights are looked up again, because FSDP has just put whole ones in their places
            self._zero = averaging.stand_in(self.input, trainable())

    def finish_before(self, result: Tensor) -> Tensor:
        """`result` is what the modules' work went into, on the ranks that called them."""
        if self._in_graph:
            return self.finish(result + self._zero.to(result.dtype))
        self.finish(self.input)
        return result


def call_after_gradient(leaf: Tensor, method: Callable[[Tensor], None]) -> None:
    """Hook a leaf's gradient weakly. The garbage collector cannot see through this hook to free the model."""
    weak = weakref.WeakMethod(method)

    def hook(leaf: Tensor) -> None:
        if alive := weak():
            alive(leaf)

    leaf.register_post_accumulate_grad_hook(hook)


class WatchedAveraging(Averaging, ABC):
    """For DDP and FSDP, where the end of each backward shows which gradients are missing.

    backward begins  ->  hooks note each gradient  ->  `_complete`  ->  torch's own last step  ->  `_settle`
    """

    brings_zeros_in_the_graph = False

    def __init__(self) -> None:
        super().__init__()
        self._hooked: set[Tensor] = set()
        self._counts_for: dict[Tensor, Tensor] = {}  # from a tracked tensor to its weight
        self._arrived: set[Tensor] = set()  # the weights that got a gradient in this backward
        self._in_use: set[Tensor] = set()  # those with a real one, from this backward or an earlier one
        self._unaveraged: set[Tensor] = set()  # those whose gradient is, so far, only this rank's share
        self._in_backward = self._accumulating = False
        self._wait = ExitStack()  # it spans torch's own last step, in which DDP waits for the gradients
        check_each_step(self)

    def fault_in(self, weights: Sequence[Tensor]) -> str | None:
        """Why an optimizer that has these weights must not step now."""
        if self._unaveraged and any(weight in self._unaveraged and weight.grad is not None for weight in weights):
            return (
                "The gradients have not been averaged, so each rank would step with its own tokens' share. Step after "
                "backward() has returned, and run the last forward and backward before it outside `no_sync`."
            )
        return None

    def stand_in(self, zero: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The zeros come at the end of the backward. This only makes sure that there is a backward."""
        marker = torch.zeros_like(zero, requires_grad=True)
        call_after_gradient(marker, self._note_gradient)
        return zero + marker

    @torch.compiler.disable
    def watch(self, outputs: Any) -> None:
        self._wait.close()  # a backward that raised may have left it open
        for tensor in tensors_in_graph(outputs) if torch.is_grad_enabled() else ():
            tensor.register_hook(self._backward_hook())

    def _backward_hook(self) -> Any:
        return self._begin_backward

    @abstractmethod
    def _weights(self) -> Sequence[Tensor]:
        """The weights as the optimizer holds them, in the same order on all ranks."""

    @abstractmethod
    def _complete(self) -> None:
        """Supply the gradients that torch is still waiting for."""

    @abstractmethod
    def _settle(self) -> None:
        """Finish the gradients that DDP or FSDP has left unaveraged at the end of the backward."""

    def _track(self, tensor: Tensor, weight: Tensor) -> None:
        """A gradient for `tensor` counts as one for `weight`."""
        # A weight that is no leaf, as under `functional_call`, hands its gradient on to those that are.
        if tensor.requires_grad and tensor.is_leaf and tensor not in self._hooked:
            self._hooked.add(tensor)
            self._counts_for[tensor] = weight
            call_after_gradient(tensor, self._note_gradient)

    def _note_gradient(self, tensor: Tensor) -> None:
        if not (self._in_backward or self._accumulating):  # the loss has passed by the outputs, as from a hook's tensor
            self._begin_unannounced(tensor)
        self._accumulating = True
        if tensor in self._counts_for:
            self._arrived.add(weight := self._counts_for[tensor])
            self._unaveraged.add(weight)

    def _begin_unannounced(self, tensor: Tensor) -> None:
        self._begin_backward(tensor)

    def _begin_backward(self, _: Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._in_use.update(weight for weight in self._weights() if weight.grad is not None)
        # Each output asks, because a backward that raised has left no callback behind.
        Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        if not self._in_backward:
            return
        self._in_backward = False
        self._in_use |= self._arrived
        if self._accumulating:  # `torch.autograd.grad` leaves the weights alone
            self._complete()
            self._wait.enter_context(waiting("to average the gradients"))
            Variable._execution_engine.queue_callback(self._settle_and_end_the_wait)
        self._arrived.clear()
        self._accumulating = False

    def _settle_and_end_the_wait(self) -> None:
        with self._wait:  # an error passes through it, and so gets the name of a rank that has stalled
            self._settle()

    def _drop_unused(self, groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
        """Take the zeros away again from the weights that no rank of `groups` used."""
        weights = self._weights()
        used_here = [weight in self._in_use for weight in weights]
        used = torch.tensor(used_here, dtype=torch.uint8).to(device, non_blocking=True)
        for group in groups:
            dist.all_reduce(used, dist.ReduceOp.MAX, group)
        filled = [number for number, weight in enumerate(weights) if not used_here[number] and weight.grad is not None]
        if filled:  # only then must the host wait for the device
            used_anywhere = used.tolist()
            for number in filled:
                if not used_anywhere[number]:
                    weights[number].grad = None
        # FSDP may hold a gradient back for a later backward. A weight's own gradient speaks for itself.
        self._in_use = {weight for weight in self._in_use if weight.grad is None}
