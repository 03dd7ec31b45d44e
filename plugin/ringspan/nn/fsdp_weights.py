"""FSDP2's weights in the user's own code, outside the forward of their module.

There, a weight is a sharded DTensor, which torch does not let meet a plain tensor. Ours gathers itself when it does:

    model.lm_head.weight.T             stays sharded, as in plain FSDP2
    hidden @ model.lm_head.weight.T    all-gather; the backward averages the gradient over FSDP's ranks
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.optim import optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.comm.collectives import averaged_over
from ringspan.errors import UnsupportedError
from ringspan.nn.averaging import CallArguments

_VIEWS = {Tensor.T, Tensor.mT, Tensor.data}  # properties that give the weight's values
_BACKWARDS = torch.autograd.grad, torch.autograd.backward
_READ_ONLY_THE_TYPE_OR_SHAPE = {"to", "type_as", "expand_as", "view_as", "reshape_as", "is_same_size"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class ShardedWeight(DTensor):
    """A weight's shard, or a DTensor that was computed from one."""

    __slots__ = ()
    fsdp_mesh: DeviceMesh

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """torch's backward would only slice this rank's gradient. This one averages it first."""
        if grad_placements is not None or not (torch.is_grad_enabled() and self.requires_grad):
            return super().full_tensor(grad_placements=grad_placements)
        averaged = self.fsdp_mesh.mesh_dim_names or ()
        summed = [Partial() if axis in averaged else Replicate() for axis in self.device_mesh.mesh_dim_names or ()]
        return averaged_over(super().full_tensor(grad_placements=summed), self.fsdp_mesh.size())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A stored file holds torch's class, so that it loads without ringspan."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _BACKWARDS or _leaves_no_value(function, name, args):
                return function(*args, **kwargs)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if "out" in kwargs or name in _READ_ONLY_THE_TYPE_OR_SHAPE or not any(map(_cannot_meet_one, tensors)):
                result = function(*args, **kwargs)
                mesh = next(x.fsdp_mesh for x in tensors if isinstance(x, cls))
                for each in result if isinstance(result, tuple | list) else [result]:
                    if type(each) is DTensor and not any(each is x for x in tensors):
                        _become_sharded_weight(each, mesh)
                return result
        args, kwargs = tree_map_only(cls, cls.full_tensor, (args, kwargs))
        return function(*args, **kwargs)


def _leaves_no_value(function: Any, name: str, args: Sequence[Any]) -> bool:
    """Whether the call only reads a property, edits a DTensor in place, or makes a new one such as Adam's moments."""
    if name in ("__get__", "__set__"):
        return name == "__set__" or function.__self__ not in _VIEWS
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        target = args[0][0] if args and isinstance(args[0], list | tuple) else args[0] if args else None
        return target is None or isinstance(target, DTensor)
    return name.endswith("_like") or name.startswith("new_")


def _cannot_meet_one(x: Tensor) -> bool:
    """Whether x cannot be an operand beside a DTensor. A scalar can, unless it would get a DTensor gradient."""
    return not isinstance(x, DTensor) and (x.numel() != 1 or (x.requires_grad and torch.is_grad_enabled()))


def _become_sharded_weight(tensor: Any, mesh: DeviceMesh) -> None:
    tensor.__class__, tensor.fsdp_mesh = ShardedWeight, mesh


@contextmanager
def as_plain_dtensors(models: Sequence[nn.Module]) -> Iterator[None]:
    """For code that tells a DTensor by its exact type, as accelerate 1.15 does when it prepares a model again."""
    weights: list[Any] = [each for model in models for each in model.parameters() if type(each) is ShardedWeight]
    for weight in weights:
        weight.__class__ = DTensor
    try:
        yield
    finally:
        for weight in weights:
            weight.__class__ = ShardedWeight


def gather_arguments(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments | None:
    """A forward pre-hook, for an input that was made from weights alone, such as a soft prompt."""
    if any(type(x) is ShardedWeight for x in (*args, *kwargs.values())):
        return tree_map_only(ShardedWeight, ShardedWeight.full_tensor, (args, kwargs))
    return None


def allow_direct_use(shard: DTensor, mesh: DeviceMesh) -> None:
    """`mesh` is the one over which FSDP averages. Weights on another, such as spread experts, stay as they are."""
    _prepare_torch()
    if set(mesh.mesh_dim_names or [None]) <= set(shard.device_mesh.mesh_dim_names or ()):
        _become_sharded_weight(shard, mesh)
    vars(shard)["_ringspan_outside_the_graph"] = True


@cache
def _prepare_torch() -> None:
    optimizer._foreach_supported_types.append(ShardedWeight)  # or optimizers would loop over the weights in Python
    torch.autograd._engine_run_backward = _refusing_shards(torch.autograd._engine_run_backward)


def _refusing_shards(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `inputs=` that are FSDP shards: the forward uses gathered copies, so they would get no gradient."""

    @wraps(run_backward)
    def checked(outputs: Any, grads: Any, retain: bool, create: bool, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, DTensor) and "_ringspan_outside_the_graph" in vars(x) for x in inputs or ()):
            raise UnsupportedError(
                "torch.autograd.grad and backward(inputs=...) cannot reach a weight that FSDP2 has sharded. "
                'Read `.grad` after a plain backward(), or use data_parallel="ddp".'
            )
        return run_backward(outputs, grads, retain, create, inputs, *args, **kwargs)

    return checked
