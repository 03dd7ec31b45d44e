"""A model's own forward, run on addresses. For that one call, what it embeds and encodes with is replaced:

get_input_embeddings()(ids)   notes the IDs, and returns addresses
get_image_features(pixels)    runs on this rank's share, and returns addresses for all pieces; so for video and audio
language_model(...)           takes the merged addresses aside, and goes on as a text model's call with token IDs
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, swapped
from ringspan_patches.features.media.addresses import REMEDY, AddressBook, Lookup
from ringspan_patches.features.media.dealing import EncoderShare
from ringspan_patches.features.media.deepstack import DEEPSTACK
from ringspan_patches.features.media.pieces import Pieces
from ringspan_patches.model.batch import read_by_the_host
from ringspan_patches.model.call import Step

_EMBEDDINGS, _PER_LAYER = "inputs_embeds", "per_layer_inputs"


class Merging(ExitStack):
    """The replacements last until the model calls its decoder, or until this is closed."""

    def __init__(self, step: Step, model: Any, pieces: Mapping[str, Pieces]) -> None:
        super().__init__()
        self.book = AddressBook(step.transport, step.copies)
        self._step, self._model, self._decoder = step, model, step.decoder
        self._table = model.get_input_embeddings()
        self._ids: Tensor | None = None
        self._in_encoder = False

        replacements: dict[str, Any] = {"get_input_embeddings": lambda: self._embed_text}
        replacements["language_model"] = _Replaced(self._decoder, self._enter_decoder)
        if per_layer := getattr(self._decoder, "get_per_layer_inputs", None):
            replacements["language_model"].get_per_layer_inputs = partial(self._embed_per_layer, per_layer)
        for kind in pieces:
            name = f"get_{kind}_features"
            replacements[name] = partial(self._encode, getattr(model, name), pieces[kind])
        for name in "embed_vision", "embed_audio":
            if hasattr(embedder := getattr(model, name, None), "vocab_offset"):
                replacements[name] = _Replaced(embedder, partial(self._embed_marks, embedder))
        for name, replacement in replacements.items():
            self.enter_context(swapped(model, name, replacement))

    def _embed_text(self, ids: Tensor) -> Tensor:
        self._ids = ids
        return self._look_up(self._table, _EMBEDDINGS, ids)

    def _embed_per_layer(self, method: Method, ids: Tensor, *embeddings: object) -> Tensor:
        """Gemma's second table. Gemma 4 also passes embeddings, which are not read where there are IDs."""
        unread = [None] * len(embeddings)
        return self._look_up(lambda local_ids: method(local_ids, *unread), _PER_LAYER, ids)

    def _embed_marks(self, embedder: Any, **inputs: Any) -> Tensor:
        """Gemma 3n's projectors also hold the embeddings of tokens such as the end of an image."""
        if self._in_encoder:
            return embedder(**inputs)
        return self._look_up(embedder, _EMBEDDINGS, inputs["input_ids"])

    @torch.compiler.disable
    def _look_up(self, embed: Callable[[Tensor], Tensor], argument: str, ids: Tensor) -> Tensor:
        return self.book.issue(Lookup(ids, embed, argument), ids.device).view(*ids.shape, 1)

    @torch.compiler.disable
    def _encode(self, method: Method, pieces: Pieces, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_encoder:  # Qwen3-VL's method for video calls the one for images
            return method(*args, **kwargs)
        with swapped(self, "_in_encoder", True):
            return EncoderShare(pieces, self.book).run(method, args, kwargs)

    def _enter_decoder(self, **inputs: Any) -> Any:
        self.close()
        merged = {name: x for name in (_EMBEDDINGS, _PER_LAYER) if (x := inputs.pop(name, None)) is not None}
        self._check([*merged.values(), *(inputs.get(DEEPSTACK) or ())], inputs)
        with swapped(self._step, "book", self.book), swapped(self._step, "addresses", merged):
            return self._decoder(**inputs | {"input_ids": self._ids})

    @torch.compiler.disable
    def _check(self, merged: list[Tensor], inputs: dict[str, Any]) -> None:
        self._step.copies.of(*merged, *read_by_the_host(inputs).values())  # one wait for all that the model has made
        if not merged or not all(map(self.book.issued, merged)):
            raise UnsupportedError(f"{type(self._model).__name__} computes with its input embeddings. {REMEDY}")


class _Replaced:
    """Passes for a module, but for its call."""

    def __init__(self, module: Any, call: Method) -> None:
        self._module, self._call = module, call

    def __call__(self, **inputs: Any) -> Any:
        return self._call(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
