"""FlashAttention 3, from its package or from the hub. It alone can leave room on the GPU for transfers.

The first of these that exists is used, and kept, so that the build which passed the self-check is the one that runs:

1. the package flash-attn-3;
2. a hub build that the process has loaded, as transformers does for a model that asks for FlashAttention 3;
3. a hub build that ringspan fetches, which it does only for kernel="flash3".
"""

from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from ringspan.comm.nccl import SMS_FOR_TRANSFERS
from ringspan.errors import UnsupportedError
from ringspan.kernels import hub
from ringspan.kernels.base import Scoring
from ringspan.kernels.flash_packages import FlashPackage
from ringspan.kernels.varlen import VarlenCall, VarlenKernel

# The package's own code, and vLLM's fork, which is what transformers loads for "flash_attention_3".
HUB_BUILDS = "flash_attn3", "vllm_flash_attn3"
HUB_REPOSITORY, HUB_VERSION = "kernels-community/flash-attn3", 2  # the version that transformers asks for

# The fork's ops have no defaults. These values turn off its rotary embedding and its own context parallelism.
_NEUTRAL = {"is_rotary_interleaved": False, "cp_world_size": 1, "cp_rank": 0}


@dataclass(eq=False, kw_only=True)
class Flash3(FlashPackage):
    hub_build: ModuleType | None = None

    def is_available(self) -> bool:
        if not self.installed and self.hub_build is None:
            loaded = hub.loaded_builds()
            self.hub_build = next((loaded[name] for name in HUB_BUILDS if name in loaded), None)
        return self.installed or self.hub_build is not None

    def fetch_if_needed(self, q: Tensor, v: Tensor, scoring: Scoring) -> None:
        """Download the hub's build for a user who has named this kernel, if it could run the call."""
        if self.is_available() or not VarlenKernel.supports(self, q, v, scoring):
            return
        try:
            self.hub_build = hub.fetch_build(HUB_REPOSITORY, HUB_VERSION)
        except Exception as error:  # no `kernels` package, no network, or no build for this torch and CUDA
            raise UnsupportedError(
                f'kernel="flash3" needs the package {self.distribution}, or else {HUB_REPOSITORY} from the hub, '
                f"which could not be loaded: {error!r}. Install {self.distribution}, or install the package "
                'kernels and let it reach the hub once, or set kernel to "auto".'
            ) from error

    def library(self) -> Any:
        """The ops that the build registers, because its Python wrappers have changed their keywords."""
        return super().library().torch.ops.flash_attn_3 if self.installed else _hub_ops(self.hub_build)

    def _arguments(self, call: VarlenCall, scoring: Scoring) -> dict[str, Any]:
        return super()._arguments(call, scoring) | {"sm_margin": SMS_FOR_TRANSFERS if call.leaves_room else 0}


@cache
def _hub_ops(build: ModuleType) -> SimpleNamespace:
    return SimpleNamespace(fwd=hub.op_of(build, "fwd", _NEUTRAL), bwd=hub.op_of(build, "bwd", _NEUTRAL))


FLASH_3 = Flash3(
    name="flash3",
    generations=(9,),
    distribution="flash-attn-3",
    module="flash_attn_interface",
    forward_name="fwd",
    backward_name="bwd",
    forward_extras={"num_splits": 1},
    backward_extras={},
    causal_keyword="is_causal",
)
