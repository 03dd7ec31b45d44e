"""`ringspan.balance`: dynamic context parallelism in any data-parallel loop."""

import os
import warnings
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, Unpack
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from ringspan import remedies
from ringspan.comm import timeouts
from ringspan.comm.failures import gather_objects
from ringspan.comm.nccl import ring_group_options
from ringspan.comm.transport import Alone, GroupTransport, Transport, as_transport
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.options import OptionArguments, Options
from ringspan.schedule.pooling import pools_of
from ringspan_patches.attach import attach_dynamically
from ringspan_patches.model.locate import has_decoder
from ringspan_patches.parallel.wrappers import watch_for_a_wrapper

Model = TypeVar("Model", bound=nn.Module)

# By the data-parallel group: its ranks, this rank's pool, and the ranks in a machine. All models of a job share them.
_connected: "WeakKeyDictionary[Any, tuple[Transport, Transport, int]]" = WeakKeyDictionary()


def balance(model: Model, group: dist.ProcessGroup | None = None, **options: Unpack[OptionArguments]) -> Model:
    """Let data-parallel ranks share the work of each step, in place. Call it on every rank, before DDP, FSDP or ZeRO.

    Each rank keeps its own batch, and gets the loss and the outputs that plain data parallelism gives it. Inside the
    forward, the ranks pool their sequences: long ones are cut over several ranks, and short ones move uncut. So no rank
    waits for another, and memory follows the mean of the ranks' tokens. What cannot be pooled exactly runs unpooled.

    Args:
        model: A decoder-only transformers model, or a wrapper such as PEFT's around one. Add adapters first.
        group: The ranks whose gradients will be averaged. By default that is the whole job.
        **options: See the manual's options, or `help(ringspan.options.Options)`, and above all `memory="auto"`.

    Returns:
        The same model object. All ranks must call it equally often in training.

    Raises:
        ValueError: An option is not valid, or the model is on a ring already.
        UnsupportedError: An option needs a fixed size.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    balance_with(model, group, timeouts.choose(options))
    return model


def balance_with(model: nn.Module, group: dist.ProcessGroup | None, options: Options, pools: bool = True) -> None:
    """Unless it `pools`, the model only gets its options."""
    for name in "head_parallel", "expert_parallel":
        if getattr(options, name) > 1:
            raise UnsupportedError(f"{name}={getattr(options, name)} needs a fixed cp. Leave it out, or give a size.")
    if not has_decoder(model):
        warnings.warn(
            f"Only a decoder-only transformers model can be balanced, so {type(model).__name__} runs as plain data "
            "parallelism. A fixed cp serves any module.",
            PerformanceWarning,
            stacklevel=3,
        )
        return
    remedies.started(replace(remedies.start(), is_dynamic=pools))
    ranks, pool, machine = _connect(group, options)
    watch_for_a_wrapper(attach_dynamically(model, options, ranks, pool if pools else Alone(), machine))


def _connect(group: dist.ProcessGroup | None, options: Options) -> tuple[Transport, Transport, int]:
    """All data-parallel ranks, this rank's pool, and the number of ranks in a machine."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("Call torch.distributed.init_process_group before ringspan.balance.")
    if not dist.is_initialized() or (given := as_transport(group)).size == 1:
        return Alone(), Alone(), 1
    if (key := group or dist.group.WORLD) not in _connected:
        timeouts.make_job_groups(owns_default_group=False)
        # It waits patiently, because some ranks may have taken long to load their model.
        machine = min(gather_objects(int(os.environ.get("LOCAL_WORLD_SIZE", given.size))))
        (pool,) = (each for each in pools_of(given.names, machine) if dist.get_rank() in each)
        timeout = timedelta(seconds=options.timeout)
        groups = [
            dist.new_group(list(ranks), timeout, pg_options=ring_group_options(timeout), use_local_synchronization=True)
            for ranks in dict.fromkeys([tuple(given.names), tuple(pool)])
        ]
        timeouts.limit(groups)
        _connected[key] = GroupTransport(groups[0]), GroupTransport(groups[-1]), machine
    return _connected[key]
