"""A user's forward hook is the one way to see tokens in shard order, so it gets a warning."""

import warnings
from collections.abc import Mapping

from torch import nn

_LIBRARIES = {"torch", "transformers", "accelerate", "deepspeed", "peft", "trl", "ringspan", "ringspan_patches"}


def warn_of_hooks(decoder: nn.Module, names: Mapping[nn.Module, str]) -> None:
    for module in list(decoder.modules())[1:]:
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.partition(".")[0] not in _LIBRARIES:
                return warnings.warn(
                    f"The forward hook on {names[module]} sees only this rank's tokens, as one row, and a few trial "
                    "runs at the first call. For whole hidden states, pass output_hidden_states=True.",
                    stacklevel=1,
                )
