"""The forward of a model around the decoder, such as one that holds a vision tower."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method
from ringspan_patches.model.media.towers import enter_towers, towers_of
from ringspan_patches.model.on_ring import HeadAlone, ModelOnRing
from ringspan_patches.model.step import Step


class EntranceForward:
    """For a model around the decoder. Callers may use it directly, and it may hold towers and make the masks."""

    def __init__(self, ring: ModelOnRing, is_trunk: bool) -> None:
        """A trunk has no part in the head."""
        self.ring, self.is_trunk = ring, is_trunk

    def __call__(self, module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring = self.ring
        if isinstance(ring.running, HeadAlone):
            return ring.running.outputs if self.is_trunk else forward(*args, **kwargs)
        inputs = Arguments(module, args, kwargs).named
        with ring.joined(inputs) as step:
            if step is None or module.config is ring.decoder.config:
                return forward(*args, **kwargs)
            self._enter_towers(module, step, inputs)
            # The outermost model leaves the masks to one inside it, if there is one. Its own code may run a teacher.
            makes_masks = module is not ring.model or ring.path[1].config is ring.decoder.config
            with ring.naming_the_ring(step) if makes_masks else nullcontext():
                outputs = forward(*args, **kwargs)
            if self.is_trunk and step.single_token is not None and not _same_memory(outputs[0], step.single_token):
                raise UnsupportedError(
                    f"{type(module).__name__} changes its decoder's output, so the loss cannot run in tiles. "
                    "Pass output_logits=True."
                )
            return outputs

    @torch.compiler.disable
    def _enter_towers(self, module: Any, step: Step, inputs: dict[str, Any]) -> None:
        ring = self.ring
        if ring.replicas is None:  # the ranks of one ring all have the same images
            return
        towers = towers_of(module, ring.path, ring.model.get_output_embeddings())
        if call := enter_towers(module, towers, inputs, ring.replicas, ring.averaging, step.device):
            step.towers.append(step.cleanup.enter_context(call))


def _same_memory(a: Tensor, b: Tensor) -> bool:
    """ZeRO-3's hooks hand on another tensor object."""
    return a.shape == b.shape and a.data_ptr() == b.data_ptr()
