"""`ringspan.enable`: from here on, its `cp`, accelerate's cp_size and DeepSpeed's "context_parallel" mean the ring."""

from typing import Unpack

from ringspan.comm.nccl import add_network_channels
from ringspan.options import OptionArguments, Size
from ringspan_patches.integrations import children, ray, request, ring, sentence_transformers, size
from ringspan_patches.integrations.accelerate.patches import PATCHES as ACCELERATE_PATCHES
from ringspan_patches.integrations.accelerate.processes import count_ranks_again
from ringspan_patches.integrations.accelerate.replicas import current_ring_or_pool, shared_state
from ringspan_patches.integrations.deepspeed.flag import read_flag
from ringspan_patches.integrations.deepspeed.patches import PATCHES as DEEPSPEED_PATCHES
from ringspan_patches.integrations.swift import PATCHES as SWIFT_PATCHES
from ringspan_patches.integrations.trainer.patches import PATCHES as TRAINER_PATCHES
from ringspan_patches.integrations.trl.patches import PATCHES as TRL_PATCHES

# The wrappers import their libraries only inside functions, so reading these lists loads none of them.
PATCHES = [*ACCELERATE_PATCHES, *DEEPSPEED_PATCHES, *TRAINER_PATCHES, *TRL_PATCHES]
PATCHES += [*sentence_transformers.PATCHES, *ray.PATCHES, *SWIFT_PATCHES]
_enabled = False


def enable(cp: Size | None = None, **options: Unpack[OptionArguments]) -> None:
    """Turn context parallelism on in a Trainer, TRL, accelerate or DeepSpeed script.

    Call it on every rank, before the training arguments, the Accelerator and the model are made.

    It patches each of those libraries when the script imports it, or at once if it has been imported,
    and loads none of them itself. A second call adds to the options, until the ring has started.

    Args:
        cp: The number of ranks that share each batch. With "dynamic", each rank keeps its own batch, and the ranks
            share the work as `balance` does. By default it is accelerate's `cp_size`, or "context_parallel" in the
            DeepSpeed config. Without any size, only the option `memory` has an effect.
        **options: See the manual's options, or `help(ringspan.options.Options)`. None of them changes the result.

    Raises:
        ValueError: The size or an option is not valid, or differs from one that was given elsewhere.
        RuntimeError: An Accelerator or a DeepSpeed config that asks for a ring has been made already,
            or the call changes the options of a running ring.

    Errors in the config, and an `UnsupportedError` for a setting or a library version that the ring
    cannot serve, are raised later, when the arguments, the Accelerator or the engine are made. If a size
    is set and no model is on the ring when an optimizer first steps, that step raises an `UnsupportedError`.
    """
    global _enabled
    is_a_new_size = cp not in (None, size.given()) or "memory" in options
    if made := (not _enabled and _made_with_the_flag()) or (is_a_new_size and _made_without_a_ring()):
        raise RuntimeError(
            f"ringspan.enable() came too late: {made} has already been set up without the ring. Move the call "
            "to the top of the script, or start the script with `python -m ringspan run`."
        )
    if not _enabled and (flags := children.inherited()):
        ring.obey_the_command_line(**flags)
    ring.add_options(options)
    if cp is not None:
        size.give(cp, "ringspan.enable()")
    if not _enabled:
        _enabled = True
        add_network_channels()
        for patch in PATCHES:
            patch.apply()
    if source := request.from_the_launch() or (size.given() != 1 and f"cp={size.given()} in {size.source}"):
        request.expect_a_ring(source)
        flags = children.inherited()
        if cp is not None:
            flags = {"checkpointing": False} | flags | {"options": flags.get("options", {}) | {"cp": cp}}
        children.pass_on(flags)  # the script may leave the training to a child process


def undo() -> None:
    """Take back every patch and option. Models, trainers and accelerate's state keep the ring that they have."""
    global _enabled
    _enabled = False
    for patch in reversed(PATCHES):
        patch.undo()
    ring.forget_rings_and_options()
    request.forget()
    children.stop_passing_on()
    count_ranks_again()


def _made_without_a_ring() -> str | None:
    return "an Accelerator" if "parallelism_config" in shared_state() and not current_ring_or_pool() else None


def _made_with_the_flag() -> str | None:
    """Describe an existing object that asks for a ring, if there is one."""
    parallelism = shared_state().get("parallelism_config")
    if parallelism is not None and parallelism.cp_size > 1:
        return "an Accelerator with cp_size"
    configs = [
        getattr(each, attribute, {})
        for module, class_name, attribute in (
            ("accelerate.utils.deepspeed", "HfDeepSpeedConfig", "config"),
            ("deepspeed.runtime.config", "DeepSpeedConfig", "_param_dict"),
        )
        for each in request.live_instances(module, class_name)
    ]
    if any(read_flag(config).is_on for config in configs):
        return 'a DeepSpeed config with "context_parallel"'
    return None
