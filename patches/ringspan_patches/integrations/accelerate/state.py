"""Making an Accelerator: reading the switches, filling in the mesh, and starting the ring."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ringspan.comm.topology import Topology
from ringspan.errors import UnsupportedError
from ringspan_patches.integrations import size
from ringspan_patches.integrations.accelerate.rank_counts import begin_set_up
from ringspan_patches.integrations.accelerate.replicas import current_ring, shared_state, without_cp
from ringspan_patches.integrations.deepspeed.flag import Flag, autotp_size, join_switches
from ringspan_patches.integrations.patching import Function, require
from ringspan_patches.integrations.pool import start_pool
from ringspan_patches.integrations.request import expect_a_ring
from ringspan_patches.integrations.ring import start_ring


def asked_cp_size(parallelism: Any) -> int:
    """accelerate's cp_size: from this ParallelismConfig, or else from its launcher's environment or `enable`."""
    from accelerate import ParallelismConfig
    from accelerate.utils import parse_flag_from_env

    if parallelism is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        parallelism = ParallelismConfig()
    if parallelism is not None and parallelism.cp_size > 1:
        size.agree_with(parallelism.cp_size, "accelerate's config")
        return parallelism.cp_size
    return Flag.of(size.given()).size


def allow_ddp(plain: Function, config: Any) -> None:
    """Let accelerate validate a ParallelismConfig as if cp were 1, so that it accepts cp beside DDP."""
    from accelerate.utils import TorchContextParallelConfig

    cp = int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", 1)) if config.cp_size is None else config.cp_size
    if type(cp) is not int:
        raise ValueError(f"cp_size must be a whole number, not {cp!r}.")
    if cp <= 1:
        return plain(config)
    config.cp_size = 1
    plain(config)
    config._set_size("cp", cp)
    config.cp_handler = config.cp_handler or TorchContextParallelConfig()
    _refuse_ulysses(config)


def allow_cpu(plain: Function, config: Any, accelerator: Any) -> None:
    if config.cp_size == 1:  # otherwise `_fill_in` has checked the sizes
        plain(config, accelerator)


def build_the_whole_mesh(plain: Function, *args: Any, **kwargs: Any) -> None:
    with without_cp(False):
        plain(*args, **kwargs)


def start_if_asked(plain: Function, state: Any, *args: Any, **kwargs: Any) -> None:
    if not args and not kwargs:  # only a look at the shared state
        return plain(state)
    call = inspect.signature(plain).bind(state, *args, **kwargs)
    given = call.arguments
    plugins, parallelism = given.get("deepspeed_plugin") or {}, given.get("parallelism_config")
    plugins = list(plugins.values()) if isinstance(plugins, dict) else [plugins]
    flag = _flag(plugins, asked_cp_size(parallelism))
    if flag.size == 1:
        return _set_up_without_a_fixed_size(plain, call, flag, plugins)
    require("accelerate")
    expect_a_ring(f"the Accelerator's context-parallel size of {flag.size}")
    if "parallelism_config" in shared_state():
        if (ring := current_ring()) is None or ring.cp != flag.size:
            raise ValueError(
                f"This process already has an Accelerator with cp_size={ring.cp if ring else 1}, and all share one "
                f"state. Give cp_size={flag.size} to the first one."
            )
        return plain(state, *args, **kwargs)
    _set_up_with_a_ring(plain, call, flag, plugins)


def _set_up_without_a_fixed_size(plain: Function, call: inspect.BoundArguments, flag: Flag, plugins: list[Any]) -> None:
    state = call.args[0]
    if flag.is_dynamic:
        expect_a_ring('cp="dynamic"')
    if flag.is_dynamic and "parallelism_config" not in shared_state():
        with _first_state(plain, call, plugins):
            if (parallelism := state.parallelism_config) and parallelism.non_data_parallel_size > 1:
                raise UnsupportedError('tp_size and sp_size need a fixed cp. Give a size in place of "dynamic".')
    else:
        plain(*call.args, **call.kwargs)
    state.pool = shared_state().get("pool") or start_pool(flag.is_dynamic, flag.options, "accelerate")


def _set_up_with_a_ring(plain: Function, call: inspect.BoundArguments, flag: Flag, plugins: list[Any]) -> None:
    from accelerate import ParallelismConfig

    state, given = call.args[0], call.arguments
    given["parallelism_config"] = parallelism = given.get("parallelism_config") or ParallelismConfig()
    with _first_state(plain, call, plugins):
        _fill_in(parallelism, flag.size, state)
        tp = autotp_size(plugins[0].deepspeed_config) if plugins else parallelism.tp_size
        state.ring = start_ring(flag.size, tp, flag.options, state.device)
        if state.distributed_type != "FSDP":
            state.ring.refuse_expert_parallel("DeepSpeed" if plugins else "DDP")
    begin_set_up(flag.size)


@contextmanager
def _first_state(plain: Function, call: inspect.BoundArguments, plugins: list[Any]) -> Iterator[None]:
    """Run `call`, the first AcceleratorState's `__init__`, and then the block. `plugins` are DeepSpeed's."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import parse_flag_from_env, patch_environment

    state, given = call.args[0], call.arguments
    # On the CPU, accelerate starts one process unless told `cpu`, and drops DeepSpeed if told.
    if given.get("cpu") or parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available():
        PartialState(cpu=True, **given.get("kwargs", {}))
        given["cpu"] = False
    keep_deepspeed = patch_environment(ACCELERATE_USE_CPU="false") if plugins else nullcontext()
    try:
        with without_cp(), keep_deepspeed:
            plain(*call.args, **call.kwargs)
        _choose_backend(state, given.get("fsdp_plugin"))
        yield
    except Exception:
        AcceleratorState._reset_state()  # or the next Accelerator would take it for a finished one
        raise


def _flag(plugins: list[Any], cp_size: int) -> Flag:
    flags = [join_switches(plugin.deepspeed_config, cp_size) for plugin in plugins] or [
        Flag(cp_size, is_dynamic=size.given() == "dynamic")
    ]
    if any(flag != flags[0] for flag in flags):
        raise ValueError('The DeepSpeed plugins differ in "context_parallel". Give all of them the same block.')
    return flags[0]


def _choose_backend(state: Any, fsdp_plugin: Any) -> None:
    from accelerate import DistributedType, PartialState

    if state.distributed_type == DistributedType.MEGATRON_LM:
        raise UnsupportedError("cp_size cannot be combined with Megatron-LM. Use FSDP2, DDP or DeepSpeed.")
    if fsdp_plugin is not None and fsdp_plugin.fsdp_version != 2:
        raise UnsupportedError(
            'cp_size cannot be combined with FSDP1. Set fsdp_version to 2 (Trainer calls it "version").'
        )
    if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
        # FSDP2 runs on gloo, but the CPU is missing from accelerate's list of devices for it.
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)


def _fill_in(parallelism: Any, cp: int, state: Any) -> None:
    """Data parallelism takes the remaining ranks, unless the user has given its size."""
    _refuse_ulysses(parallelism)
    if parallelism.tp_size > 1 and state.distributed_type != "FSDP":
        raise UnsupportedError(
            "tp_size beside cp_size needs FSDP2, and a model that was loaded without `distributed_config`. "
            'With DeepSpeed, write "tensor_parallel": {"autotp_size": N} in its config instead.'
        )
    dp = Topology.of_world(state.num_processes, cp, parallelism.tp_size).dp
    parallelism._set_size("cp", cp)
    if parallelism.data_parallel_size == 1:
        sharded = state.distributed_type in ("FSDP", "DEEPSPEED")
        parallelism._set_size("dp_shard" if sharded else "dp_replicate", dp)
    if parallelism.data_parallel_size != dp:
        raise ValueError(
            f"dp_replicate_size x dp_shard_size is {parallelism.data_parallel_size}, but {state.num_processes} "
            f"processes with cp_size={cp} leave {dp}. Make them match, or leave both out."
        )


def _refuse_ulysses(parallelism: Any) -> None:
    if parallelism.sp_size > 1:
        raise UnsupportedError(
            f"The ring cannot be combined with sp_size={parallelism.sp_size}. Set sp_size to 1. "
            "For Ulysses on the ring, use the option head_parallel."
        )
