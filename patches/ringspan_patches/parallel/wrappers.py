"""Finding the DDP or FSDP that a user puts around a balanced model afterwards.

It matters for weights that a rank may not use, such as a vision encoder's or an expert's. That rank must bring zeros,
but a weight that no rank used must end with no gradient, and only a watched wrapper can do both.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ringspan.nn.ddp import Replication
from ringspan.nn.fsdp import Sharding
from ringspan.nn.intercept import Method, intercept
from ringspan_patches.features.media.encoders import encoder_weights
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.weight_hooks import MAY_BE_SKIPPED


def watch_for_a_wrapper(ring: ModelOnRing) -> None:
    if encoder_weights(ring) or any(MAY_BE_SKIPPED in vars(module) for module in ring.decoder.modules()):
        intercept(ring.root, _BeforeTheHooks(ring), "_call_impl")  # FSDP begins its work in a forward pre-hook


class _BeforeTheHooks:
    def __init__(self, ring: ModelOnRing) -> None:
        self._ring = ring

    def __call__(self, root: nn.Module, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._look_around(root)
        return call(*args, **kwargs)

    @torch.compiler.disable
    def _look_around(self, root: nn.Module) -> None:
        ring, ddp = self._ring, DistributedDataParallel._get_active_ddp_module()
        if ddp is not None:
            if not isinstance(ring.averaging, Replication):
                ring.average_with(Replication(ddp.module, ddp))
            assert isinstance(ring.averaging, Replication)
            ring.averaging.follow_from_inside(ddp)
        elif _is_fsdps_root(root) and not isinstance(ring.averaging, Sharding):
            shard = next(weight for weight in root.parameters() if isinstance(weight, DTensor))
            ring.average_with(Sharding(root, shard.device_mesh))


def _is_fsdps_root(module: nn.Module) -> bool:
    """Before its forward. A unit further out would have marked it by now."""
    return isinstance(module, FSDPModule) and module._get_fsdp_state()._is_root is not False
