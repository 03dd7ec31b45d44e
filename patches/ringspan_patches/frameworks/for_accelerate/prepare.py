"""`Accelerator.prepare`: models go on the ring, and loaders and schedulers count a ring as one process."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, data_loader, scheduler
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed import fsdp

from ringspan.nn.intercept import swapped
from ringspan_patches.frameworks.for_accelerate.replicas import StateWithoutCp, current_ring, without_cp
from ringspan_patches.frameworks.patching import Function, around


@around(Accelerator, "prepare")
def _prepare(plain: Function, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    if (ring := current_ring()) is None:
        return plain(accelerator, *objects, **kwargs)
    _attach([each for each in objects if isinstance(each, nn.Module)])
    if accelerator.is_fsdp2:
        weights = accelerator.torch_device_mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]
        ring.limit_wait(*weights.get_all_groups())
    with without_cp():
        return plain(accelerator, *objects, **kwargs)


@around(Accelerator, "_prepare_fsdp2")
def _leave_the_head_to_the_root(plain: Function, *args: Any) -> Any:
    """accelerate makes one FSDP unit of the last norm and the head. Older torch needs each to run exactly once."""
    if current_ring() is None or torch.__version__ >= "2.13":
        return plain(*args)
    fully_shard = fsdp.fully_shard

    def shard_single_modules(module: Any, **settings: Any) -> Any:
        return module if isinstance(module, list) else fully_shard(module, **settings)

    with swapped(fsdp, "fully_shard", shard_single_modules):
        return plain(*args)


@around(Accelerator, "prepare_model", "model", "device_placement", "evaluation_mode")
def _prepare_model(
    plain: Function, accelerator: Any, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
) -> nn.Module:
    _attach([model])
    was_prepared = getattr(model, "_is_accelerate_prepared", False)
    model = plain(accelerator, model, device_placement, evaluation_mode)
    if current_ring() and evaluation_mode:
        # Or `train()` after `evaluate()` would get no DDP, and each rank would keep its own share of the gradient.
        model._is_accelerate_prepared = was_prepared
    return model


def _attach(models: Sequence[nn.Module]) -> None:
    """Small modules of the user's own may go with a transformers model. Alone, they are refused."""
    if (ring := current_ring()) is None:
        return
    from transformers import PreTrainedModel

    known = [model for model in models if any(isinstance(module, PreTrainedModel) for module in model.modules())]
    for model in known if known or ring.has_model else models:
        ring.attach(model)


@around(Accelerator, "maybe_context_parallel")
def _leave_whole(plain: Function, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """The model shards its own inputs."""
    return nullcontext() if current_ring() else plain(*args, **kwargs)


@around(Accelerator, "prepare_data_loader")
def _load_by_replica(plain: Function, *args: Any, **kwargs: Any) -> Any:
    with without_cp():
        return plain(*args, **kwargs)


@around(Accelerator, "_prepare_device_mesh")
def _mesh_without_cp(plain: Function, accelerator: Any) -> Any:
    """The loader needs a mesh only to give tp ranks the same batch."""
    mesh = plain(accelerator)
    if (ring := current_ring()) is None:
        return mesh
    if ring.tp == 1:
        return None
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return mesh
    return mesh[tuple(name for name in mesh.mesh_dim_names if name != "cp")]


@around(data_loader, "PartialState")
@around(scheduler, "AcceleratorState")
def _state_without_cp(plain: Function, *args: Any, **kwargs: Any) -> Any:
    state = plain(*args, **kwargs)
    return StateWithoutCp(state, ring) if (ring := current_ring()) else state


@around(data_loader.DataLoaderAdapter, "__init__")
def _share_batches(plain: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Below accelerate's own iteration, so that its look-ahead and end-of-data flags follow the first rank."""
    plain(loader, *args, **kwargs)
    if current_ring():
        loader.base_dataloader.__iter__ = partial(_batches, loader.base_dataloader)


def _batches(loader: Any) -> Iterator[Any]:
    return ring.same_batches(iter(loader)) if (ring := current_ring()) else iter(loader)


@around(scheduler.AcceleratedScheduler, "__init__")
def _explain_steps(plain: Function, prepared: Any, *args: Any, **kwargs: Any) -> None:
    plain(prepared, *args, **kwargs)
    per_process = prepared.step_with_optimizer and not prepared.split_batches
    if (ring := current_ring()) and per_process and AcceleratorState().is_main_process:
        warnings.warn(
            f"A prepared scheduler advances by {ring.peers.size} per step, as it would without cp. If the script "
            f"multiplies its step counts by accelerator.num_processes, divide that by cp_size, {ring.cp}.",
            stacklevel=1,
        )
