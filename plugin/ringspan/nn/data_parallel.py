"""Averaging gradients over dp x cp with torch's FSDP2 or DDP."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ringspan.errors import UnsupportedError
from ringspan.nn.override import Override, swapped
from ringspan.nn.weights import ModelPart, local_part

_REPLACED = "_ringspan_replaced"


def shard_weights(
    model: nn.Module, layers: Iterable[nn.Module], mesh: DeviceMesh, compute_dtype: torch.dtype | None = None
) -> None:
    """FSDP2: each layer's weights are gathered while it runs, all others for the whole forward or backward."""
    # Inputs stay as they are: casting them would also round a count of targets.
    precision = MixedPrecisionPolicy(compute_dtype, compute_dtype and torch.float32, cast_forward_inputs=False)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # By default the root stays gathered until a backward. If none comes, an optimizer would be given
    # those copies, or leave them stale. A pipeline's step always ends with its weights sharded.
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=not isinstance(model, ModelPart))


def equalize_weights(model: nn.Module, copies: DeviceMesh) -> None:
    """Give all copies the first one's weights. Unseeded ranks draw different adapters and new heads."""
    with torch.no_grad():
        for weight in model.parameters() if copies.size() > 1 else ():
            dist.broadcast(local_part(weight), group=copies.get_group(), group_src=0)


class ReplicatedForward(Override):
    """DDP inside the model's own forward, so that its class, methods and parameter names stay."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__(model.to(mesh.device_type))
        # Buffers are equal anyway, and broadcasting them would make replicas evaluate in step.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(_Inner(model, self.plain), process_group=mesh.get_group(), **no_buffers)
        vars(model)["no_sync"] = self._ddp.no_sync

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ddp(*args, **kwargs)


class _Inner(nn.Module):
    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, forward


@contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Sharding makes new parameters. An optimizer that has the old ones would silently train nothing."""
    for weight in model.parameters():
        vars(weight)[_REPLACED] = weight.requires_grad
    yield
    for weight in model.parameters():
        vars(weight).pop(_REPLACED, None)
    _watch_optimizers()


@cache
def _watch_optimizers() -> None:
    def refuse_replaced(optimizer: Optimizer, *_: object) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if any(weight.grad is None and vars(weight).get(_REPLACED) for weight in weights):
            raise UnsupportedError(
                "The optimizer has weights that sharding has replaced, so it would not train the model. "
                "Make it after `parallelize` or `pipeline`."
            )

    register_optimizer_step_pre_hook(refuse_replaced)


class SameWeightsGuard(Override):
    """Weights that become trainable after FSDP or DDP was applied would silently never be averaged."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._trainable, self.running = self._trainable_names(), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and (added := self._trainable_names() - self._trainable):
            raise UnsupportedError(
                f"{min(added)} became trainable after `parallelize`, so its gradient would not be averaged. "
                "Add adapters and unfreeze weights first."
            )
        with swapped(self, "running", True):
            return self.plain(*args, **kwargs)

    def _trainable_names(self) -> set[str]:
        # Wrappers, such as torch's for checkpointing or compiling, add private parts to the names.
        named = (name for name, weight in self.module.named_parameters() if weight.requires_grad)
        return {".".join(part for part in name.split(".") if not part.startswith("_")) for name in named}
