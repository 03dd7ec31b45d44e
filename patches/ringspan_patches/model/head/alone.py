"""Running whatever a model does after its decoder, and nothing else."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ringspan.nn.gathering import without_gathering
from ringspan.nn.intercept import Method
from ringspan.nn.state import Settings
from ringspan_patches.model.on_ring import HeadAlone, ModelOnRing
from ringspan_patches.model.registry import names_in_forward

LARGE_LOGITS = 2**30  # bytes


def are_large_logits(size: int) -> bool:
    return size >= LARGE_LOGITS


class _HiddenOnly(BaseModelOutput):
    """Passes for any decoder's output: whatever else a model asks of it is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class Head:
    """The model's own forward, with given hidden states in place of the decoder's work.

    That applies whatever the model does to its logits, such as a scale or a softcap, with no knowledge of its family.
    """

    def __init__(self, ring: ModelOnRing, forward: Method, owner: Any) -> None:
        """`owner` is the innermost model that has the head."""
        self.ring, self._forward = ring, forward
        self.modules = _head_modules(ring, owner)
        self._settings = Settings(self.modules)

    def __call__(self, hidden: Tensor, **inputs: Any) -> Any:
        """`hidden` is [1, tokens, width]. The head's weights must have been gathered."""
        ring = self.ring
        ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        routing = {"output_router_logits": False} if hasattr(ring.decoder.config, "output_router_logits") else {}
        alone = HeadAlone(_HiddenOnly(hidden))
        with ring.run(alone), without_gathering([*ring.path, *self.modules]), self._settings.restored():
            return self._forward(input_ids=ids, return_dict=True, **routing, **inputs)

    def logits(self, tile: Tensor) -> Tensor:
        """From [tokens, width] to [tokens, vocabulary]."""
        return self(tile[None]).logits.squeeze(0)


def _head_modules(ring: ModelOnRing, owner: Any) -> list[nn.Module]:
    """The output embeddings, and what else a text model's forward names, such as a masked LM's transform."""
    embeddings, named = ring.model.get_output_embeddings(), names_in_forward(owner)
    text_only = owner.config is ring.decoder.config  # in other models, the rest are encoders
    trees = {name: list(child.modules()) for name, child in owner.named_children() if child not in ring.path}
    return [
        each for name, tree in trees.items() if embeddings in tree or (text_only and name in named) for each in tree
    ]
