"""Tensor hooks and `torch.autograd.grad` on weights, with the gradient that one process would have.

A rank's backward brings a weight only a share of its gradient, and the mean over the ring is the full one. Usually
DDP, FSDP or ZeRO takes that mean later. Where someone looks earlier, it comes first, and a second time is harmless:

    this rank's share -> all-reduce over the ring -> the user's hooks -> `torch.autograd.grad`, or DDP, FSDP or ZeRO
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ringspan.comm.agreement import require_agreement
from ringspan.comm.host_link import any_rank
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.weights import holders

Hook = Callable[[Tensor], Tensor | None]

_BOOKKEEPERS = "ringspan.", "ringspan_patches.", "deepspeed.", "torch.distributed.fsdp."
_USED_DIRECTLY = "it is used outside its module as well, and FSDP averages those two parts of its gradient apart"


def is_bookkeeping(hook: Any) -> bool:
    """Whether a hook is a library's, which only notes that a gradient has arrived."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_BOOKKEEPERS)


class _Deferred:
    """Keeps a hook's place in its tensor's table, where its handle can remove it, but `FullGradient` runs it."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, _: Tensor) -> None:
        pass


class FullGradient:
    """A hook on one weight. It does nothing unless someone looks at the gradient."""

    def __init__(self, weight: Tensor, name: str, ring: Transport, obstacle: str | None) -> None:
        """`obstacle` says why the ranks cannot form this weight's full gradient."""
        self.name, self.obstacle, self._ring = name, obstacle, ring
        self.hooked_ranks = 0  # how many ranks of the ring had a hook on the weight at the last forward
        weight.register_hook(self)
        self._table: dict[int, Any] = weight._backward_hooks  # type: ignore[assignment]
        self._keys: tuple[int, ...] = ()
        self._has_hooks = False

    @staticmethod
    def of(weight: Tensor) -> "FullGradient | None":
        for hook in (weight._backward_hooks or {}).values():
            if type(hook) is FullGradient:
                return hook
        return None

    def take_over_hooks(self) -> bool:
        """Defer any new hooks on the weight, at each forward. Returns whether the weight has any."""
        if self._keys != tuple(self._table):
            self._table.update({key: _Deferred(hook) for key, hook in self._table.items() if not is_bookkeeping(hook)})
            self._keys, self._has_hooks = tuple(self._table), bool(self._hooks())
        return self._has_hooks

    def refuse(self, what: str, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{what} would not get the full gradient of {self.name}, because {reason}. "
            "Read or change `.grad` after backward() instead."
        )

    def _hooks(self) -> list[Hook]:
        return [each.hook for each in self._table.values() if isinstance(each, _Deferred)]

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if self._keys != tuple(self._table) and not all(map(is_bookkeeping, self._table.values())):
            raise UnsupportedError(
                f"The hook on {self.name} came too late for the ring. Register it before the forward."
            )
        if grad is None or not (self.hooked_ranks or _is_asked_for()):
            return None
        what = "A hook" if self.hooked_ranks else "torch.autograd.grad"
        if reason := self.obstacle or (isinstance(grad, DTensor) and _USED_DIRECTLY):
            raise self.refuse(what, reason)
        if torch.is_grad_enabled():
            raise self.refuse(what, "create_graph=True cannot differentiate the average over the ring")
        remedy = "Use the same weights on every rank, or read `.grad` after backward()."
        require_agreement({"the weight whose gradient comes next": self.name}, self._ring, grad.device, remedy)
        grad = self._ring.all_reduce(grad / self._ring.size)
        return run_hooks(self._hooks(), grad, self.hooked_ranks, self._ring) if self.hooked_ranks else grad


def run_hooks(hooks: Iterable[Hook], grad: Tensor, hooked_ranks: int, ring: Transport) -> Tensor:
    """The gradient after this rank's hooks. Unless all ranks have some, they may only read it, as for logging."""
    given, version = grad, grad._version
    for hook in hooks:
        grad = grad if (result := hook(grad)) is None else result
    has_changed = grad is not given or given._version != version
    if hooked_ranks < ring.size and any_rank([has_changed], ring, grad.device)[0]:
        raise UnsupportedError(
            "A hook that only some ranks of a ring have changes a gradient. Register it on all ranks."
        )
    return grad


def _is_asked_for() -> bool:
    """Whether `torch.autograd.grad` is going to return the gradient that a hook is looking at."""
    node = torch._C._current_autograd_node()
    parents: Sequence[Any] = [parent for parent, _ in node.next_functions if parent is not None]
    try:
        goes_on = any(map(torch._C._will_engine_execute_node, parents or [node]))
    except RuntimeError:  # torch's answer for a leaf that is asked for
        return not parents
    return bool(parents) and not goes_on


@contextmanager
def keeping_hooks(models: Sequence[nn.Module]) -> Iterator[None]:
    """Carry tensor hooks over to the new weights that FSDP makes. The old handles still remove them."""
    held = [(weight._backward_hooks, places[0]) for model in models for weight, places in holders(model).items()]
    yield
    for table, (module, name) in held:
        if table and not any(map(is_bookkeeping, table.values())):
            weight = module._parameters[name]
            if weight is not None and weight._backward_hooks is not table:
                weight._backward_hooks = table
