"""The FSDP2 units that accelerate would make but that cannot work. Their weights are left to the root's unit."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ringspan.nn.intercept import swapped
from ringspan_patches.integrations.patching import Function


def skipping_unworkable_units(accelerator: Any, models: Sequence[nn.Module]) -> AbstractContextManager[None]:
    if not accelerator.is_fsdp2:
        return nullcontext()
    from torch.distributed import fsdp

    for name in "ringspan.nn.fsdp", "ringspan_patches.parallel.experts.spreading":
        import_module(name)  # now, or it would keep a stand-in for `fully_shard`
    return swapped(fsdp, "fully_shard", _WorkableUnits(models, fsdp.fully_shard))


class _WorkableUnits:
    """Stands in for `fully_shard`."""

    def __init__(self, models: Sequence[nn.Module], fully_shard: Function) -> None:
        self.models, self.fully_shard = models, fully_shard
        self._sharded: set[nn.Module] = set()

    def __call__(self, unit: Any, **settings: Any) -> Any:
        # accelerate makes one unit of the last norm and the head. Older torch needs each to run exactly once.
        if isinstance(unit, list) and torch.__version__ < "2.13":
            return unit
        inside = {module for each in (unit if isinstance(unit, list) else [unit]) for module in each.modules()}
        # A wrap policy may name a module around the embedding, which the head shares and accelerate shards again.
        if inside <= self._sharded or self._shares_a_weight(inside):
            return unit
        self._sharded |= inside
        return self.fully_shard(unit, **settings)

    def _shares_a_weight(self, inside: set[nn.Module]) -> bool:
        weights = {weight for module in inside for weight in module.parameters(recurse=False)}
        outside = (module for model in self.models for module in model.modules() if module not in inside)
        return any(weight in weights for module in outside for weight in module.parameters(recurse=False))
