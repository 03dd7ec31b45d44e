"""A module's models on the ring, its weights under FSDP2 or DDP, and checkpoints that hold full tensors."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.errors import UnsupportedError
from ringspan.modules.blocks import blocks_with_own_weights, find_blocks
from ringspan.nn.ddp import Replication
from ringspan.nn.fsdp import Sharding, replacing_weights, shard_weights
from ringspan.nn.intercept import intercept
from ringspan.nn.weights import holders, whole_tensor
from ringspan_patches.model.locate import outermost_models
from ringspan_patches.model.on_ring import ModelOnRing, OnRing, any_ring_of
from ringspan_patches.parallel.export.saving import take_over_saving
from ringspan_patches.parallel.guards import AveragingGuard
from ringspan_patches.parallel.parallelize import drops_layers
from ringspan_patches.parallel.parts import allow_part_calls

_SETTINGS = "_ringspan_strategy"  # an attribute of a module that has been set up
_REPLICATION = "_ringspan_replication"  # and of one under DDP
_SHARD = "_ringspan_shard"  # an attribute of a weight that FSDP2 has replaced


def attach(root: nn.Module, ring_or_pool: Any, settings: str) -> bool:
    """Put the models in `root` on the ring. False if an earlier call, such as `fit` before `test`, has done that."""
    if (earlier := vars(root).get(_SETTINGS)) == settings:
        return False
    if earlier or _models_in(root):
        raise UnsupportedError(
            f"This {type(root).__name__} holds a model that is already on a ring, from "
            f"{f'RingStrategy({earlier})' if earlier else 'another module, `parallelize` or `balance`'}. "
            "Give the strategy a plain model."
        )
    if any(weight.is_meta or isinstance(weight, DTensor) for weight in root.parameters()):
        raise UnsupportedError(
            "RingStrategy shards the weights itself, and cannot fill a model on the meta device. Load it plainly."
        )
    # Beside a model on the ring, a module without layers, such as a head, runs unsharded on every rank.
    if outermost_models(root) or find_blocks(root) or not ring_or_pool.has_model:
        ring_or_pool.attach(root)
    vars(root)[_SETTINGS] = settings
    return True


def _models_in(root: nn.Module) -> list[OnRing]:
    return list(dict.fromkeys(filter(None, map(any_ring_of, root.modules()))))


def watch(ddp: DistributedDataParallel) -> Replication:
    """Close DDP's gaps, such as weights that only some ranks use. Each `fit` makes a new wrapper."""
    root = ddp.module
    if (replication := vars(root).get(_REPLICATION)) is None:
        replication = vars(root)[_REPLICATION] = Replication(root, ddp)
        for model in _models_in(root):
            model.average_with(replication)
            allow_part_calls(model, root)
    replication.follow(ddp)
    return replication


def shard(root: nn.Module, device: torch.device, rings: int) -> None:
    """FSDP2 over all ranks. A step calls the models by hand, and each such call counts as one of the root."""
    if scalar := next((name for name, weight in root.named_parameters() if weight.ndim == 0), None):
        raise UnsupportedError(
            f'FSDP2 cannot shard the scalar {scalar}. Give it the shape [1], or use data_parallel="ddp".'
        )
    _take_the_first_ranks_values(root, device)
    models, before = _models_in(root), holders(root)
    mesh = DeviceMesh(device.type, list(range(dist.get_world_size())), mesh_dim_names=("shard",))
    with replacing_weights(root):
        shard_weights(root, [unit for model in models for unit in _units(model, rings)][::-1], mesh)
        root.to(device)  # only now, so that no device holds all weights. Metrics and `module.device` need it.
    for weight, ((module, name), *_) in before.items():
        vars(weight)[_SHARD] = getattr(module, name)
    sharding = Sharding(root, mesh)
    for model in models:
        model.average_with(sharding)
        allow_part_calls(model, root)
        intercept(root, guard := AveragingGuard(model))
        model.add(guard)
    for module in root.modules():
        if not isinstance(module, torch.jit.ScriptModule) and next(module.parameters(recurse=False), None) is not None:
            module.register_load_state_dict_pre_hook(_shard_loaded_weights)
    for saver in _outermost_savers(root):
        take_over_saving(saver, device)


def _units(model: OnRing, rings: int) -> Sequence[nn.Module]:
    if isinstance(model, ModelOnRing):
        return [module for module in model.root.modules() if isinstance(module, GradientCheckpointingLayer)]
    # Under layer drop, each ring would skip other layers, whose weights all rings must gather together.
    return [] if rings > 1 and drops_layers(model.root) else blocks_with_own_weights(model.root, list(model.blocks))


def _outermost_savers(module: nn.Module) -> list[nn.Module]:
    """The transformers models, or PEFT's wrappers around them."""
    if hasattr(type(module), "save_pretrained") and outermost_models(module):
        return [module]
    return list(dict.fromkeys(saver for child in module.children() for saver in _outermost_savers(child)))


@torch.no_grad()
def _take_the_first_ranks_values(root: nn.Module, device: torch.device) -> None:
    """As DDP does. Unseeded ranks draw different adapters and heads."""
    for tensor in chain(root.parameters(), root.buffers()):
        dist.broadcast(moved := tensor.to(device).contiguous(), 0)
        if moved is not tensor:
            tensor.copy_(moved)


def give_shards_to(optimizer: Optimizer) -> None:
    """For an optimizer that was made before the sharding, and for one that will load full tensors."""
    for group in optimizer.param_groups:
        for place, weight in enumerate(group["params"]):
            if (sharded := vars(weight).get(_SHARD)) is not None:
                group["params"][place] = sharded
                if weight in optimizer.state:
                    optimizer.state[sharded] = _sharded_state(optimizer.state.pop(weight), sharded)
    optimizer.register_load_state_dict_pre_hook(_shard_loaded_state)


def _shard_loaded_state(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    numbers, weights = (
        chain.from_iterable(group["params"] for group in groups)
        for groups in (loaded["param_groups"], optimizer.param_groups)
    )
    weight_of = dict(zip(numbers, weights, strict=False))  # torch reports groups that do not match
    return loaded | {"state": {key: _sharded_state(each, weight_of.get(key)) for key, each in loaded["state"].items()}}


def _sharded_state(state: Any, weight: Tensor | None) -> Any:
    return {name: _sharded_like(weight, value) for name, value in state.items()} if isinstance(state, dict) else state


def _shard_loaded_weights(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: object) -> None:
    for name, weight in module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False):
        if name in loaded:
            loaded[name] = _sharded_like(weight, loaded[name])


def _sharded_like(weight: Tensor | None, value: Any) -> Any:
    is_full = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (isinstance(weight, DTensor) and is_full and value.shape == weight.shape):
        return value
    return distribute_tensor(value.detach(), weight.device_mesh, weight.placements, src_data_rank=None)


def gather(state: Any, seen: dict[object, Tensor] | None = None) -> Any:
    """Full tensors in place of shards, on rank 0's host. The other ranks, which do not write, get only the shapes."""
    seen = {} if seen is None else seen
    if isinstance(state, DTensor):
        # Tied weights stay one tensor. Their addresses cannot tell, because all empty shards have the same.
        if id(state) not in seen:
            seen[id(state)] = whole_tensor(state).to("cpu" if dist.get_rank() == 0 else "meta")
        return seen[id(state)]
    if isinstance(state, dict):
        entries = {key: gather(value, seen) for key, value in state.items()}
        if all(entries[key] is value for key, value in state.items()):
            return state
        (state := copy.copy(state)).update(entries)  # a copy keeps the versions in a state dict's `_metadata`
    elif type(state) in (list, tuple):
        return type(state)(gather(each, seen) for each in state)
    return state


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    state = gather(module.state_dict(keep_vars=True))
    state.update({name: value.detach() for name, value in state.items() if isinstance(value, Tensor)})
    return state
