"""Stand-ins for the hub kernels that transformers puts into a loaded model, at a switch of mode on a GPU.

They come the way that the real ones do: transformers' own table names the repositories, and the `kernels` package loads
a build for each. Only the download is left out, by that package's variable for local builds.
"""

import os
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

_REPOSITORIES = "liger-kernels", "activation", "rotary", "fla", "mamba-ssm"
_BUILD = Path(__file__).with_name("hub_build")

calls = defaultdict(list)  # by kernel: the shape of its first operand


@contextmanager
def at_hand():
    """Inside, a model that has `use_kernels` on, as `from_pretrained` leaves it, gets the stand-ins."""
    builds = ":".join(f"kernels-community/{name}={_BUILD}" for name in _REPOSITORIES)
    calls.clear()
    with patch.dict(os.environ, USE_HUB_KERNELS="1", LOCAL_KERNELS=builds):
        yield


def whole_delta_net():
    """A config that swaps in a kernel for all of Qwen3.5's recurrent layer."""
    from transformers import KernelConfig

    return KernelConfig({"Qwen3_5GatedDeltaNet": "kernels-community/fla:Qwen3_5GatedDeltaNet"})
