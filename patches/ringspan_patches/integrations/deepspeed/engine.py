"""DeepSpeed's config, engine and loader: starting the ring, and counting its batch once."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ringspan import remedies
from ringspan.comm.topology import Topology
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan_patches.integrations.accelerate.replicas import current_ring_or_pool
from ringspan_patches.integrations.deepspeed.flag import autotp_size, read_flag
from ringspan_patches.integrations.deepspeed.idle_encoders import IdleEncoders
from ringspan_patches.integrations.deepspeed.saving import gather_weights_for_saving
from ringspan_patches.integrations.patching import Function, require
from ringspan_patches.integrations.pool import start_pool
from ringspan_patches.integrations.request import expect_a_ring
from ringspan_patches.integrations.ring import start_ring


def count_real_samples(plain: Function, config: Any) -> None:
    from deepspeed import comm

    flag = read_flag(config._param_dict)
    if not flag.is_on:
        return plain(config)
    expect_a_ring('"context_parallel" in the DeepSpeed config')
    if not comm.is_initialized():
        comm.init_distributed()
        config.global_rank, config.world_size = dist.get_rank(), dist.get_world_size()
    if (cp := flag.size) == 1:
        return plain(config)
    Topology.of_world(dist.get_world_size(), cp, autotp_size(config._param_dict))  # raises unless the sizes fit
    with swapped(config, "world_size", config.world_size // cp):
        try:
            plain(config)
        except AssertionError as error:
            raise ValueError(
                f"{error}. A ring of {cp} ranks trains on one batch, so train_batch_size must be "
                f"train_micro_batch_size_per_gpu x gradient_accumulation_steps x {config.world_size}."
            ) from None


def start_if_asked(plain: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(plain).bind(engine, *args, **kwargs).arguments
    flag = read_flag(config := given.get("config") or {})
    # accelerate may be making the engine.
    framework = remedies.start().framework if current_ring_or_pool() else "deepspeed"
    pool = start_pool(flag.is_dynamic, flag.options, framework) if flag.size == 1 else None
    if flag.size == 1 and pool is None:
        return plain(engine, *args, **kwargs)
    require("deepspeed")
    if given.get("mpu") is not None or given.get("mesh_device") is not None:
        raise UnsupportedError(
            '"context_parallel" cannot be combined with an mpu or mesh_param, as Ulysses and PipelineModule use. '
            'Leave them out. For Ulysses on the ring, write "head_parallel" in "context_parallel".'
        )
    if pool:
        balanced = pool.attach(given["model"])
        plain(engine, *args, **kwargs)
        return _keep_gradient_links(engine, balanced)
    ring = start_ring(flag.size, autotp_size(config), flag.options, _device(), framework)
    ring.refuse_expert_parallel("DeepSpeed")
    models: list[Any] = [each for each in ring.attach(given["model"]) if hasattr(each, "decoder")]
    vars(engine)["_ring"] = ring
    plain(engine, *args, **kwargs)
    ring.limit_wait(engine.data_parallel_group, engine.seq_data_parallel_group)
    gather_weights_for_saving(engine)
    _keep_gradient_links(engine, models)
    from ringspan_patches.features.media.encoders import encoder_weights

    encoders = {
        weight: model.averaging for model in models for weight in encoder_weights(model) if weight.requires_grad
    }
    if encoders and isinstance(engine.basic_optimizer, torch.optim.Optimizer):
        IdleEncoders(engine, ring, encoders)


def _keep_gradient_links(engine: Any, models: list[Any]) -> None:
    from ringspan_patches.model.output_gradients import keep_links

    decoders = {model.decoder for model in models}
    for module in engine.module.modules() if engine.zero_optimization_stage() == 3 else ():
        if not decoders.isdisjoint(module.modules()):
            keep_links(module)


def load_by_replica(plain: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
    with _counting_replicas(engine):
        loader = plain(engine, *args, **kwargs)
    loader._ring = vars(engine).get("_ring")
    return loader


def share_batches(plain: Function, loader: Any) -> Any:
    """Give a ring its first rank's batches. DeepSpeed's loader takes each batch from its `data`."""
    iterator = plain(loader)
    if ring := getattr(loader, "_ring", None):
        loader.data = ring.same_batches(loader.data)
    return iterator


def resize_by_replica(plain: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
    with _counting_replicas(engine):
        plain(engine, *args, **kwargs)


@contextmanager
def _counting_replicas(engine: Any) -> Iterator[None]:
    if (ring := vars(engine).get("_ring")) is None:
        yield
        return
    with (
        swapped(engine, "dp_world_size", ring.dp),
        swapped(engine, "global_rank", ring.topology.replica_of(dist.get_rank())),
        swapped(engine, "mpu", None),
    ):
        yield


def _device() -> torch.device:
    """This rank's device, which DeepSpeed's engine has not selected yet."""
    from deepspeed import comm, get_accelerator

    accelerator = get_accelerator()
    return torch.device(accelerator.device_name(comm.get_local_rank()))
