"""Hub kernels that may be called on a sharded output, which has no memory for them to read."""

from torch import nn

from ringspan_patches.model.feature import Feature
from ringspan_patches.model.hub_layers import prepare_for_sharded_inputs
from ringspan_patches.model.on_ring import ModelOnRing


class HubKernelsAfterTheLayers(Feature):
    """Those are in the heads, and in the final norm, as for the logits of an early layer."""

    def __init__(self, ring: ModelOnRing) -> None:
        self._ring = ring

    def equip(self, modules: list[nn.Module]) -> None:
        ring = self._ring
        if ring.options.outputs == "whole":
            return
        owners = [model for model in ring.path[:-1] if model.config is ring.decoder.config]  # the others have encoders
        heads = [child for model in owners for child in model.children() if child not in ring.path]
        final = ring.decoder.children() if ring.options.outputs == "sharded" else ()
        prepare_for_sharded_inputs([*final, *(module for head in heads for module in head.modules())])
