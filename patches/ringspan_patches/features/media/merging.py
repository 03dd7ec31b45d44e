"""A model's own forward, run on addresses. For that one call, what it embeds and encodes with is replaced:

get_input_embeddings()(ids)   notes the IDs, and returns addresses
get_image_features(pixels)    runs on this rank's share, and returns addresses for all pieces; so for video and audio
language_model(...)           takes the merged addresses aside, and goes on as a text model's call with token IDs
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, swapped
from ringspan_patches.features.media.addresses import REMEDY, AddressBook, Lookup
from ringspan_patches.features.media.dealing import EncoderShare
from ringspan_patches.features.media.deepstack import DEEPSTACK
from ringspan_patches.features.media.pieces import Multimodal, Pieces
from ringspan_patches.model.batch import read_by_the_host
from ringspan_patches.model.call import Step
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.on_ring import ModelOnRing


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedStep(Step):
    """The decoder is called with token IDs, and these addresses wait to take their place."""

    book: AddressBook
    addresses: dict[str, Tensor]  # by the decoder's argument, [rows, length, 1]


class Merging(ExitStack):
    """The replacements last until the model calls its decoder, or until this is closed."""

    def __init__(self, ring: ModelOnRing, step: Step, model: Any, pieces: Mapping[str, Pieces]) -> None:
        super().__init__()
        self.book, self.in_encoder = AddressBook(step.transport, step.copies), False
        self.decoder: Any = CalledInstead(ring.decoder, self._enter_decoder)
        self._ring, self._step, self._model, self._kind = ring, step, model, cast(Multimodal, find_kind(model))
        self._table = model.get_input_embeddings()
        self._ids: Tensor | None = None

        self.replace("get_input_embeddings", lambda: self._embed_text)
        self.replace("language_model", self.decoder)
        for kind in pieces:
            name = f"get_{kind}_features"
            self.replace(name, partial(self._encode, getattr(model, name), pieces[kind]))
        self._kind.replace_lookups(model, self)

    def replace(self, name: str, value: Any) -> None:
        self.enter_context(swapped(self._model, name, value))

    @torch.compiler.disable
    def look_up(self, embed: Callable[[Tensor], Tensor], ids: Tensor, argument: str = "inputs_embeds") -> Tensor:
        """Addresses for `embed(ids)`, which will go into that argument of the decoder."""
        return self.book.issue(Lookup(ids, embed, argument), ids.device).view(*ids.shape, 1)

    def _embed_text(self, ids: Tensor) -> Tensor:
        self._ids = ids
        return self.look_up(self._table, ids)

    @torch.compiler.disable
    def _encode(self, method: Method, pieces: Pieces, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_encoder:  # the method for video may call the one for images
            return method(*args, **kwargs)
        with swapped(self, "in_encoder", True):
            return EncoderShare(pieces, self.book).run(method, args, kwargs)

    def _enter_decoder(self, **inputs: Any) -> Any:
        self.close()
        merged = {name: x for name in self._kind.embedded if (x := inputs.pop(name, None)) is not None}
        self._check([*merged.values(), *(inputs.get(DEEPSTACK) or ())], inputs)
        step = self._step.deciding(path="fast or refuse")  # the general path has no use for addresses
        with self._ring.run(MergedStep(**vars(step), book=self.book, addresses=merged)):
            return self._ring.decoder(**inputs | {"input_ids": self._ids})

    @torch.compiler.disable
    def _check(self, merged: list[Tensor], inputs: dict[str, Any]) -> None:
        self._step.copies.of(*merged, *read_by_the_host(inputs).values())  # one wait for all that the model has made
        if not merged or not all(map(self.book.issued, merged)):
            raise UnsupportedError(f"{type(self._model).__name__} computes with its input embeddings. {REMEDY}")


class CalledInstead:
    """Passes for a module, but for its call."""

    def __init__(self, module: Any, call: Method) -> None:
        self._module, self._call = module, call

    def __call__(self, **inputs: Any) -> Any:
        return self._call(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
