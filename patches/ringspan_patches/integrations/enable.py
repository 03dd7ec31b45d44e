"""`ringspan.enable`: from here on, accelerate's cp_size and DeepSpeed's "context_parallel" mean the ring."""

from typing import Unpack

from ringspan.comm.nccl import add_network_channels
from ringspan.options import OptionArguments
from ringspan_patches.integrations import children, request, ring
from ringspan_patches.integrations.accelerate.patches import PATCHES as ACCELERATE_PATCHES
from ringspan_patches.integrations.accelerate.rank_counts import end_set_up
from ringspan_patches.integrations.accelerate.replicas import shared_state
from ringspan_patches.integrations.deepspeed.flag import read_flag
from ringspan_patches.integrations.deepspeed.patches import PATCHES as DEEPSPEED_PATCHES
from ringspan_patches.integrations.trainer.patches import PATCHES as TRAINER_PATCHES
from ringspan_patches.integrations.trl.patches import PATCHES as TRL_PATCHES

# The wrappers import their libraries only inside functions, so reading these lists loads none of them.
PATCHES = [*ACCELERATE_PATCHES, *DEEPSPEED_PATCHES, *TRAINER_PATCHES, *TRL_PATCHES]
_enabled = False


def enable(**options: Unpack[OptionArguments]) -> None:
    """Let a config value turn the ring on in a Trainer, TRL, accelerate or DeepSpeed script.

    Call it on every rank, before the training arguments, the Accelerator and the model are made.
    The ring then runs if accelerate's `cp_size`, or the size in the DeepSpeed config's
    "context_parallel" block, is above 1. Without such a value, training is unchanged.

    It patches each of those libraries when the script imports it, or at once if it has been imported,
    and loads none of them itself. A second call adds to the options, until the ring has started.

    Args:
        **options: See `help(ringspan.options.Options)` or docs/options.md. None of them changes the result.

    Raises:
        ValueError: An option is unknown or has a bad value.
        RuntimeError: An Accelerator or a DeepSpeed config that asks for a ring has been made already,
            or the call changes the options of a running ring.

    Errors in the config, and an `UnsupportedError` for a setting or a library version that the ring
    cannot serve, are raised later, when the arguments, the Accelerator or the engine are made. If a size
    is set and no model is on the ring when an optimizer first steps, that step raises an `UnsupportedError`.
    """
    global _enabled
    if not _enabled and (made := _made_with_the_flag()):
        raise RuntimeError(
            f"ringspan.enable() came too late: {made} has already been set up without the ring. Move the call "
            "to the top of the script, or start the script with `python -m ringspan run`."
        )
    if not _enabled and (flags := children.inherited()):
        ring.obey_the_command_line(**flags)
    ring.add_options(options)
    if not _enabled:
        _enabled = True
        add_network_channels()
        for patch in PATCHES:
            patch.apply()
        if source := request.from_the_launch():
            request.expect_a_ring(source)
            children.pass_on(children.inherited())  # the script may leave the training to a child process


def undo() -> None:
    """Take back every patch and option. Models, trainers and accelerate's state keep the ring that they have."""
    global _enabled
    _enabled = False
    for patch in reversed(PATCHES):
        patch.undo()
    ring.forget_rings_and_options()
    request.forget()
    children.stop_passing_on()
    end_set_up()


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
    if any(read_flag(config).size > 1 for config in configs):
        return 'a DeepSpeed config with "context_parallel"'
    return None
