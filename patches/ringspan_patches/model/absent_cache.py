"""A forward on the ring keeps no K/V cache. With `None` in its place, the next call would silently lose the context."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NoReturn

import torch
from transformers import Cache

from ringspan.errors import UnsupportedError
from ringspan_patches.model.documents import keeps_cache
from ringspan_patches.model.keywords import CACHE_NAMES


class AbsentCache(Cache):
    """It stands where the plain model would return a cache, and raises when it is used."""

    def __init__(self) -> None:
        pass

    @property
    def layers(self) -> NoReturn:
        """All methods of a cache go through these."""
        raise UnsupportedError(
            "This cache is empty, because its forward ran on the ring, where no rank has all keys and values. "
            "Use ringspan.generate, or run that forward under torch.no_grad() with use_cache=True."
        )

    def __repr__(self) -> str:
        return "AbsentCache()"


@torch.compiler.disable
def note_absent_cache(decoder: Any, inputs: Mapping[str, Any], outputs: Any) -> None:
    """Put one into the decoder's outputs, in place, if the plain decoder would have made a cache in this call."""
    names = [each.name for each in fields(outputs)]
    name = next((name for name in names if name in CACHE_NAMES), None)
    is_encoder = getattr(decoder.config, "is_decoder", None) is False and "encoder" in decoder._modules
    if name is None or is_encoder or not keeps_cache(decoder, inputs.get("use_cache")):
        return
    outputs[name] = AbsentCache()
    for later in names[names.index(name) + 1 :]:  # callers may index the outputs by number
        if later in outputs:
            outputs.move_to_end(later)
