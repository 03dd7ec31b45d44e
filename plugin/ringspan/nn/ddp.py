"""DDP, with its silent gaps closed.

DDP averages in the first backward after each of its forwards, and only if every weight gets a gradient. Otherwise
it does nothing, and says nothing. Without a ring that is harmless on one replica; on a ring each rank would keep its
own share of the gradient. So any backward that DDP leaves alone is averaged here.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ringspan.comm.transport import GroupTransport
from ringspan.nn.averaging import WatchedAveraging
from ringspan.nn.intercept import Method, intercept, swapped
from ringspan.nn.tiling import without_tensor_hooks


class Replication(WatchedAveraging):
    """Watches one DDP wrapper. A deep copy of the model has none, so all of its gradients are averaged here."""

    def __init__(self, model: nn.Module, ddp: DistributedDataParallel) -> None:
        self.__setstate__((model, GroupTransport(ddp.process_group)))
        self.follow(ddp)
        model.register_forward_hook(self._note_forward)

    def __getstate__(self) -> tuple[nn.Module, GroupTransport]:
        return self._model, self._ranks

    def __setstate__(self, state: tuple[nn.Module, GroupTransport]) -> None:
        super().__init__()
        self._model, self._ranks = state
        self._ddp: DistributedDataParallel | None = None
        self._known_to_ddp: dict[Tensor, None] = {}
        self._syncing = True  # false inside `no_sync`
        self._ddp_is_waiting = self._sync_is_due = False
        self._last_forward_syncs = True

    def follow(self, ddp: DistributedDataParallel) -> None:
        """Watch this wrapper, and let go of any earlier one."""
        if ddp is not self._ddp:
            self._ddp, self._ddp_is_waiting = ddp, False
            self._known_to_ddp = {weight: None for weight in self._model.parameters() if weight.requires_grad}
            ddp.register_forward_pre_hook(self._note_ddp_forward)

    def follow_from_inside(self, ddp: DistributedDataParallel) -> None:
        """`follow`, during a forward of that wrapper."""
        self.follow(ddp)
        self._note_ddp_forward(ddp, ())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: the gradients of forwards inside it are averaged only with those of a later one."""
        with swapped(self._ddp, "require_backward_grad_sync", False) if self._ddp else swapped(self, "_syncing", False):
            yield

    def through_ddp(self, model: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(forward, *args, **kwargs)
        outputs = self._ddp(call) if self._ddp else call()
        self._note_forward(model, args, outputs)  # a direct call of `forward` runs no hook
        return outputs

    def _note_ddp_forward(self, ddp: DistributedDataParallel, args: object) -> None:
        self._ddp_is_waiting |= torch.is_grad_enabled() and ddp.require_backward_grad_sync

    def _note_forward(self, model: nn.Module, args: object, outputs: Any) -> None:
        self.watch(outputs)

    @torch.compiler.disable
    def watch(self, outputs: Any) -> None:
        if torch.is_grad_enabled():
            for weight in self._weights():
                self._track(weight, weight)
        super().watch(outputs)

    def _backward_hook(self) -> Callable[[Tensor], None]:
        syncing = self._ddp.require_backward_grad_sync if self._ddp else self._syncing
        self._last_forward_syncs = syncing

        def begin(grad: Tensor) -> None:
            self._sync_is_due = syncing or (self._in_backward and self._sync_is_due)
            self._begin_backward(grad)

        return begin

    def _begin_unannounced(self, tensor: Tensor) -> None:
        self._sync_is_due = self._last_forward_syncs
        self._begin_backward(tensor)

    def _weights(self) -> Sequence[Tensor]:
        return [weight for weight in self._model.parameters() if weight.requires_grad or weight in self._known_to_ddp]

    def _complete(self) -> None:
        ddp = self._ddp
        if not (ddp and self._ddp_is_waiting) or ddp.find_unused_parameters or ddp.static_graph:
            return
        missing = [weight for weight in self._known_to_ddp if weight not in self._arrived]
        frozen_since = [weight.requires_grad_() for weight in missing if not weight.requires_grad]
        if missing:  # a backward of their own runs DDP's hooks for them
            with without_tensor_hooks(missing):
                torch.autograd.backward(missing, [torch.zeros_like(weight) for weight in missing])
        for weight in frozen_since:
            weight.requires_grad_(False)

    def _settle(self) -> None:
        ddp_has_averaged, self._ddp_is_waiting = self._ddp_is_waiting, False
        if ddp_has_averaged or self._sync_is_due:
            weights = self._weights()
            self._average([weight for weight in weights if not (ddp_has_averaged and weight in self._known_to_ddp)])
            self._drop_unused([self._ranks.group], weights[0].device)
            self._unaveraged.clear()
        self._in_use.clear()

    def _average(self, weights: Sequence[Tensor]) -> None:
        """All-reduce these gradients to their mean. Any part that was averaged earlier stays as it is."""
        works = []
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            works.append(dist.all_reduce(weight.grad.div_(self._ranks.size), group=self._ranks.group, async_op=True))
        for work in works:
            work.wait()


def replicate(model: nn.Module, group: dist.ProcessGroup) -> Replication:
    """DDP inside the model's own forward, so that its methods and parameter names stay."""
    # Buffers are equal anyway, and broadcasting them would make replicas evaluate in step.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    replication = Replication(model, DistributedDataParallel(_Caller(model), process_group=group, **no_buffers))
    intercept(model, replication.through_ddp)
    vars(model)["no_sync"] = replication.no_sync
    return replication


class _Caller(nn.Module):
    """What DDP wraps: it has the model's weights, and runs whatever it is given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()
