"""`model.generate`, which runs whole on each rank and needs no other rank of the ring."""

from typing import Any

from torch.distributed.fsdp import FSDPModule

from ringspan.nn.intercept import Method
from ringspan_patches.model.on_ring import ModelOnRing


class UnshardedGenerate:
    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    def __call__(self, model: Any, generate: Method, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, FSDPModule) for module in model.modules()):
            kwargs.setdefault("synced_gpus", True)  # a rank that is done must go on serving its weights
        with self.ring.unsharded():
            return generate(*args, **kwargs)
