"""The forward of a model around the decoder, such as one that holds a vision encoder."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method
from ringspan_patches.features.media.deepstack import local_deepstack
from ringspan_patches.features.media.encoders import encoders_of, enter_encoders, with_whole_gradients
from ringspan_patches.features.media.merging import MergedStep, Merging
from ringspan_patches.features.media.outputs import without_addresses
from ringspan_patches.features.media.shortcut import pieces_to_deal
from ringspan_patches.model.attention import naming_the_ring
from ringspan_patches.model.call import Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import HeadAlone, ModelOnRing
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.step import current_step


class Media(Feature):
    """Gives the decoder the vectors of this rank's tokens, where it has been called with their addresses."""

    def local_inputs(self, step: Step, shard: Shard, inputs: Mapping[str, Any], local: dict[str, Any]) -> None:
        book = None
        if isinstance(step, MergedStep):
            book = step.book
            del local["input_ids"]
            local |= {name: step.book.local(shard, addresses, name) for name, addresses in step.addresses.items()}
        local |= local_deepstack(shard, step.on_host(inputs), book)


class OuterForward:
    """For a model around the decoder. Callers may use it directly, and it may hold encoders and make the masks."""

    def __init__(self, ring: ModelOnRing, is_trunk: bool) -> None:
        """A trunk has no part in the head."""
        self.ring, self.is_trunk = ring, is_trunk

    def __call__(self, module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring = self.ring
        if isinstance(ring.running, HeadAlone):
            return ring.running.outputs if self.is_trunk else forward(*args, **kwargs)
        arguments = Arguments(module, args, kwargs)
        with current_step(ring, arguments.named) as step:
            if step is None or module.config is ring.decoder.config:
                return forward(*args, **kwargs)
            self._enter_encoders(module, step, arguments.named)
            # The outermost model leaves the masks to one inside it, if there is one. Its own code may run a teacher.
            makes_masks = module is not ring.model or ring.path[1].config is ring.decoder.config
            with naming_the_ring(step.survey.decoder_modules) if makes_masks else nullcontext():
                if self._merges_media(module):
                    outputs = self._merge(module, step, arguments, forward)
                else:
                    outputs = forward(*args, **kwargs)
            single_token = step.receiver.single_token if step.receiver else None
            if self.is_trunk and single_token is not None and not _same_memory(outputs[0], single_token):
                raise UnsupportedError(
                    f"{type(module).__name__} changes its decoder's output, so the loss cannot run in tiles. "
                    f"{remedies.keyword('output_logits=True')}"
                )
            return outputs

    @torch.compiler.disable
    def _enter_encoders(self, module: Any, step: Step, inputs: dict[str, Any]) -> None:
        ring = self.ring
        if ring.replicas is None:  # the ranks of one ring all have the same images
            return
        encoders = encoders_of(module, ring.path, ring.model.get_output_embeddings())
        if call := enter_encoders(module, encoders, inputs, ring.replicas, ring.averaging, step.device, self.is_trunk):
            step.open_calls.append(step.cleanup.enter_context(call))

    def _merges_media(self, module: Any) -> bool:
        """The innermost model that is more than a text model puts its encoders' features among the text."""
        return module is [each for each in self.ring.path if each.config is not self.ring.decoder.config][-1]

    def _merge(self, module: Any, step: Step, arguments: Arguments, forward: Method) -> Any:
        """On addresses where this call allows it, and else on the whole batch's vectors."""
        pieces = pieces_to_deal(self.ring, step, module, arguments.named)
        media = with_whole_gradients(arguments.named, step.transport, step.device)
        if pieces is None:
            return arguments.call(forward, **media)
        with Merging(self.ring, step, module, pieces) as merging:
            outputs = arguments.call(forward, **media)
        return without_addresses(outputs, merging.book, sharded=step.decision.shards_outputs)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    """ZeRO-3's hooks hand on another tensor object."""
    return a.shape == b.shape and a.data_ptr() == b.data_ptr()
