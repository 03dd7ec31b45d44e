"""`ringspan.enable`: from here on, accelerate's cp_size and DeepSpeed's "context_parallel" mean the ring."""

import gc
import sys
from typing import Any

from ringspan_patches.frameworks import ring
from ringspan_patches.frameworks.for_deepspeed.flag import read_flag
from ringspan_patches.frameworks.patching import after_import

# Importing a patch applies it. Each waits for its library, so none is loaded or needed on our account.
_PATCHES = {
    "accelerate": "for_accelerate",
    "deepspeed": "for_deepspeed.engine",
    "transformers.training_args": "for_trainer.arguments",
    "transformers.trainer": "for_trainer.trainer",
    "trl.trainer.utils": "for_trl.fused_head",
    "trl.trainer.sft_trainer": "for_trl.sft",
    "trl.trainer.grpo_trainer": "for_trl.trainers",
    "trl.trainer.grpo_config": "for_trl.grpo_config",
}
_enabled = False


def enable(**options: Any) -> None:
    """Let a config value turn the ring on in a Trainer, TRL, accelerate or DeepSpeed script.

    Call it before the training arguments, the Accelerator and the model are made. Without such a
    value it changes nothing. `options` are those of `parallelize`; a second call adds to them.
    """
    global _enabled
    if not _enabled and (made := _made_with_the_flag()):
        raise RuntimeError(
            f"ringspan.enable() came too late: {made} has already been set up without the ring. Move the call "
            "to the top of the script, or start the script with `python -m ringspan run`."
        )
    ring.add_options(options)
    if not _enabled:
        _enabled = True
        for library, patch in _PATCHES.items():
            after_import(library, f"ringspan_patches.frameworks.{patch}")


def _made_with_the_flag() -> str | None:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    parallelism = getattr(state, "_shared_state", {}).get("parallelism_config")
    if parallelism is not None and parallelism.cp_size > 1:
        return "an Accelerator with cp_size"
    holders = {
        getattr(sys.modules.get("accelerate.utils.deepspeed"), "HfDeepSpeedConfig", None): "config",
        getattr(sys.modules.get("deepspeed.runtime.config"), "DeepSpeedConfig", None): "_param_dict",
    }
    for holder, attribute in holders.items():
        made = [each for each in gc.get_objects() if issubclass(type(each), holder)] if holder else []
        if any(read_flag(getattr(each, attribute, {})).size > 1 for each in made):
            return 'a DeepSpeed config with "context_parallel"'
    return None
