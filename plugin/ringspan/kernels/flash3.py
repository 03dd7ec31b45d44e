"""FlashAttention 3, which can leave room on the GPU for transfers."""

from dataclasses import dataclass
from typing import Any

from ringspan.kernels.base import Scoring
from ringspan.kernels.flash_packages import FlashPackage
from ringspan.kernels.varlen import VarlenCall

# An NCCL transfer is a kernel too. FlashAttention 3 holds every SM that it takes until its whole call is done,
# so a transfer that starts a moment later would wait for the end. MagiAttention reports full overlap with 4 to 8
# SMs left free, if NCCL launches no clusters. 8 of an H100's 132 cost attention at most 6%.
SMS_FOR_TRANSFERS = 8


@dataclass(eq=False, kw_only=True)
class Flash3(FlashPackage):
    def library(self) -> Any:
        """The ops that the module registers, because its Python wrappers have changed their keywords."""
        return super().library().torch.ops.flash_attn_3

    def _arguments(self, call: VarlenCall, scoring: Scoring) -> dict[str, Any]:
        return super()._arguments(call, scoring) | {"sm_margin": SMS_FOR_TRANSFERS if call.leaves_room else 0}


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
