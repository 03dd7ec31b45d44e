"""`Accelerator.prepare`: models go on the ring, and loaders count a ring as one process."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ringspan.nn.gradient_hooks import keeping_hooks
from ringspan_patches.integrations.accelerate.fsdp_units import skipping_unworkable_units
from ringspan_patches.integrations.accelerate.replicas import (
    StateWithoutCp,
    current_ring,
    current_ring_or_pool,
    without_cp,
)
from ringspan_patches.integrations.patching import Function


def prepare_on_the_ring(plain: Function, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    if current_ring_or_pool() is None:
        return plain(accelerator, *objects, **kwargs)
    from ringspan.nn.fsdp_weights import as_plain_dtensors

    _attach(models := [each for each in objects if isinstance(each, nn.Module)])
    if (ring := current_ring()) and accelerator.is_fsdp2:
        ring.limit_wait(*_fsdp_mesh(accelerator).get_all_groups())
    with (
        without_cp(),
        slicing_quietly(),
        skipping_unworkable_units(accelerator, models),
        keeping_hooks(models),
        as_plain_dtensors(models),
    ):
        prepared = plain(accelerator, *objects, **kwargs)
    for each in prepared if len(objects) > 1 else [prepared]:
        if ring and isinstance(each, nn.Module):
            _watch_averaging(accelerator, each)
    return prepared


@contextmanager
def slicing_quietly() -> Iterator[None]:
    """torch deprecates the way in which accelerate takes FSDP's axis from its mesh. No user can change that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Slicing a flattened dim")
        yield


@slicing_quietly()
def _fsdp_mesh(accelerator: Any) -> Any:
    return accelerator.torch_device_mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]


def prepare_model_on_the_ring(
    plain: Function, accelerator: Any, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
) -> nn.Module:
    _attach([model])
    was_prepared = getattr(model, "_is_accelerate_prepared", False)
    model = plain(accelerator, model, device_placement, evaluation_mode)
    if current_ring_or_pool() and evaluation_mode:
        # Or `train()` after `evaluate()` would get no DDP, and each rank would keep its own share of the gradient.
        model._is_accelerate_prepared = was_prepared
    if current_ring():
        _watch_averaging(accelerator, model)
    return model


def _watch_averaging(accelerator: Any, prepared: nn.Module) -> None:
    """Close the gaps in the DDP or FSDP that accelerate has put around a model, as `parallelize` does."""
    from torch.distributed.fsdp import FSDPModule

    from ringspan.nn.ddp import Replication
    from ringspan.nn.fsdp import Sharding
    from ringspan_patches.model.on_ring import any_ring_of
    from ringspan_patches.parallel.export.saving import take_over_saving
    from ringspan_patches.parallel.parts import allow_part_calls

    wrapper = next((each for each in prepared.modules() if isinstance(each, DDP | FSDPModule)), None)
    if wrapper is None or not (models := list(filter(None, map(any_ring_of, wrapper.modules())))):
        return
    averaging = models[0].averaging
    if isinstance(wrapper, DDP) and isinstance(averaging, Replication):  # each `train()` makes a new wrapper
        averaging.follow(wrapper)
    elif isinstance(wrapper, DDP):
        averaging = Replication(wrapper.module, wrapper)
    elif not isinstance(averaging, Sharding):
        averaging = Sharding(wrapper, _fsdp_mesh(accelerator))
        take_over_saving(wrapper, accelerator.device)
    for model in models:
        model.average_with(averaging)
        allow_part_calls(model, wrapper.module if isinstance(wrapper, DDP) else wrapper)


def _attach(models: Sequence[nn.Module]) -> None:
    """Put models on the ring. Beside one, a module without blocks, such as a head, runs whole on every rank."""
    if (ring := current_ring_or_pool()) is None:
        return
    from ringspan.modules.blocks import find_blocks

    known = [model for model in models if _holds_a_transformers_model(model) or find_blocks(model)]
    for model in known if known or ring.has_model else models:
        ring.attach(model)


def _holds_a_transformers_model(module: nn.Module) -> bool:
    from transformers import PreTrainedModel

    return any(isinstance(each, PreTrainedModel) for each in module.modules())


def keep_weights_tied(plain: Function, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Make tied weights one tensor again in the state dict that FSDP2 has gathered on rank 0."""
    state = plain(accelerator, model, *args, **kwargs)
    if current_ring() and accelerator.is_fsdp2:
        gathered: dict[nn.Parameter, Any] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if (key := name.replace("_orig_mod.", "")) in state:  # torch.compile's wrapper is not in the keys
                state[key] = gathered.setdefault(weight, state[key])
    return state


def leave_inputs_whole(plain: Function, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return nullcontext() if current_ring() else plain(*args, **kwargs)


def mesh_without_cp(plain: Function, accelerator: Any) -> Any:
    """The data loader's mesh without its cp axis. The loader needs it only to give tp ranks the same batch."""
    mesh = plain(accelerator)
    if (ring := current_ring()) is None:
        return mesh
    if ring.tp == 1:
        return None
    if accelerator.distributed_type == "DEEPSPEED":
        return mesh
    return mesh[tuple(name for name in mesh.mesh_dim_names if name != "cp")]


def state_without_cp(plain: Function, *args: Any, **kwargs: Any) -> Any:
    state = plain(*args, **kwargs)
    return StateWithoutCp(state, ring) if (ring := current_ring()) else state


def share_batches(plain: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Give a ring its first rank's batches, below accelerate's iterator, so that the end-of-data flags agree."""
    plain(loader, *args, **kwargs)
    if current_ring():
        loader.base_dataloader.__iter__ = partial(_batches, loader.base_dataloader)


def _batches(loader: Any) -> Iterator[Any]:
    return ring.same_batches(iter(loader)) if (ring := current_ring()) else iter(loader)
