"""Sharding weights over dp x cp with torch's FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from ringspan.comm.timeline import waiting
from ringspan.errors import UnsupportedError
from ringspan.nn.averaging import WatchedAveraging
from ringspan.nn.weights import ModelPart

_REPLACED = "_ringspan_replaced"
# The methods of FSDP's groups of weights in which the host waits on gloo, and the stream that computes on NCCL.
_WAITS = {
    "unshard": "to gather weights",
    "wait_for_unshard": "to gather weights",
    "post_backward": "to average the gradients",
    "finalize_backward": "to average the gradients",
}


def shard_weights(
    model: nn.Module, layers: Iterable[nn.Module], mesh: DeviceMesh, compute_dtype: torch.dtype | None = None
) -> None:
    """Each layer's weights are gathered while it runs, and all others for the whole forward or backward."""
    precision = mixed_precision(compute_dtype)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # By default the root stays gathered until a backward. If none comes, an optimizer would be given
    # those copies, or leave them stale. A pipeline's step always ends with its weights sharded.
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=not isinstance(model, ModelPart))


def mixed_precision(compute_dtype: torch.dtype | None) -> MixedPrecisionPolicy:
    """Inputs stay as they are: casting them would also round a count of targets."""
    return MixedPrecisionPolicy(compute_dtype, compute_dtype and torch.float32, cast_forward_inputs=False)


class _Slot(NamedTuple):
    """A weight's place in a module. While its unit runs, FSDP keeps the whole weight there."""

    module: nn.Module
    name: str
    shard: DTensor


class Sharding(WatchedAveraging):
    """Watches a model that FSDP has sharded.

    FSDP reduces the gradients that a unit has as one flat tensor. If one rank lacks a gradient, the sizes differ.
    So just before each unit is reduced, its missing gradients are set to zero.
    """

    def __init__(self, root: nn.Module, mesh: DeviceMesh) -> None:
        """`mesh` is the one that FSDP was given."""
        super().__init__()
        self._mesh = mesh
        units: list[nn.Module] = [module for module in root.modules() if isinstance(module, FSDPModule)]
        self._slots = {unit: list(_own_slots(unit)) for unit in units}
        self._users = Counter(slot.shard for slots in self._slots.values() for slot in slots)
        self._whole_weights: dict[nn.Module, list[Tensor]] = {}
        self._reduced_last: dict[nn.Module, bool] = {}  # at the end of the backward, for want of an input's gradient
        for unit in self._slots:
            unit.register_forward_pre_hook(self._enter_unit, with_kwargs=True)
            if mesh.size() > 1:
                _time_waits(unit)
        root.register_forward_hook(self._note_forward, prepend=True)  # so that `_complete` comes before FSDP's end

    def drop_unused(self) -> None:
        # A module whose weight is used without a call, as by a fused loss, has had no hook put on it.
        self._in_use.update(shard for shard in self._users if shard not in self._hooked and shard.grad is not None)
        groups = [group for group in self._mesh.get_all_groups() if group.size() > 1]
        self._drop_unused(groups, torch.device(self._mesh.device_type))

    def _note_forward(self, root: nn.Module, args: object, outputs: Any) -> None:
        self.watch(outputs)

    @torch.compiler.disable
    def _enter_unit(self, unit: nn.Module, args: object, kwargs: object) -> None:
        # A cast that autocast kept from an earlier forward would pass its gradient on after the unit is reduced.
        torch.clear_autocast_cache()
        if not torch.is_grad_enabled():
            return
        self._whole_weights[unit] = []
        for module, name, shard in self._slots[unit]:
            whole = getattr(module, name)
            self._track(whole, shard)
            if shard.requires_grad and shard not in self._hooked:  # TRL's head, for one, uses the shard itself
                self._hooked.add(shard)
                shard.register_hook(partial(self._note_direct_use, shard))
            if whole.requires_grad and self._users[shard] == 1:  # a tied weight's gradient comes at its last use
                self._whole_weights[unit].append(whole)
        # FSDP reduces a unit when the gradient of its inputs is known.
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.grad_fn is not None]
        self._reduced_last[unit] = not inputs
        if inputs:
            inputs[0].register_hook(lambda _: self._fill(unit))

    def _note_direct_use(self, shard: Tensor, _: Tensor) -> None:
        """Not `_track`, whose kind of hook FSDP calls for every shard that it has reduced."""
        self._arrived.add(shard)

    def _fill(self, unit: nn.Module) -> None:
        for weight in self._whole_weights[unit]:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    def _weights(self) -> Sequence[Tensor]:
        return list(self._users)

    def _complete(self) -> None:
        for unit in filter(self._reduced_last.get, self._reduced_last):
            self._fill(unit)

    def _settle(self) -> None:
        self.drop_unused()


def _time_waits(unit: Any) -> None:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        for name, purpose in _WAITS.items():
            setattr(group, name, partial(_wait_in, purpose, getattr(type(group), name), group))


@torch.compiler.disable
def _wait_in(purpose: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with waiting(purpose):
        return method(*args, **kwargs)


def _own_slots(module: nn.Module) -> Iterator[_Slot]:
    """Those of a unit, without those of the units inside it."""
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(weight, DTensor):
            yield _Slot(module, name, weight)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _own_slots(child)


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
