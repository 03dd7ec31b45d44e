"""Gemma 3, 3n and 4: images, video and audio, and further tables that embed token IDs."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn

from ringspan.nn.intercept import Method
from ringspan_patches.features.media.merging import CalledInstead, Merging
from ringspan_patches.features.media.pieces import Inputs, Multimodal, Pieces, expect, ones
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import EVERYTHING, Layer
from ringspan_patches.model.registry import is_stock

_PROJECTORS = "embed_vision", "embed_audio"


class Clips(Pieces):
    """Audio clips, padded to one length."""

    encoders = "gemma3n_audio|gemma4_audio"
    beside = ("input_features_mask",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        # Older versions of Gemma 3n return the features with embeddings of padding among them.
        is_old = "mm_encoder_outputs" not in inspect.signature(model.forward).parameters
        expect(not (is_old and model.config.model_type == "gemma3n"))


class Gemma4Images(Pieces):
    """[images, patches, ...], padded. The encoder works on the padding too, and drops it only from its result."""

    encoders = "gemma4_vision"
    beside: tuple[str, ...] = ("image_position_ids",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        places = inputs.get(self.beside[0])
        expect(isinstance(places, Tensor) and places.ndim == data.ndim == 3)
        self._real_patches = (inputs[self.beside[0]] != -1).all(-1).sum(-1).cpu()
        expect(not (self._real_patches % model.config.vision_config.pooling_kernel_size**2).any())

    def proportions(self, output: Tensor) -> Tensor:
        return self._real_patches if output.ndim == 2 else self.costs


class Gemma4Frames(Gemma4Images):
    beside = ("video_position_ids",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        super().read(model, data, inputs)
        frames = inputs.get("num_frames_per_video")
        expect(isinstance(frames, Tensor) and frames.sum() == len(data))
        self.per_item = inputs["num_frames_per_video"].tolist()

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        return super().arguments(given, chosen) | {"num_frames_per_video": ones(len(chosen))}


class _WithFurtherTables(Multimodal):
    """The decoder has a table for each layer's input. Gemma 3n's projectors embed marks, such as an image's end."""

    embedded = "inputs_embeds", "per_layer_inputs"

    def tables(self, model: Any) -> list[nn.Module]:
        projectors = (getattr(model, name, None) for name in _PROJECTORS)
        per_layer = getattr(model.language_model, "embed_tokens_per_layer", None)
        return [table for table in (*super().tables(model), per_layer, *projectors) if table is not None]

    def needs_full_sequences(self, module: Any) -> bool:
        return not is_stock(module.language_model, "get_per_layer_inputs")

    def replace_lookups(self, model: Any, merging: Merging) -> None:
        merging.decoder.get_per_layer_inputs = partial(_per_layer, merging, merging.decoder.get_per_layer_inputs)
        for name in _PROJECTORS:
            if hasattr(projector := getattr(model, name, None), "vocab_offset"):
                merging.replace(name, CalledInstead(projector, partial(_marks, merging, projector)))


def _per_layer(merging: Merging, method: Method, ids: Tensor, *embeddings: object) -> Tensor:
    """Gemma 4 also passes embeddings, which are not read where there are IDs."""
    return merging.look_up(lambda local_ids: method(local_ids, *[None] * len(embeddings)), ids, "per_layer_inputs")


def _marks(merging: Merging, projector: Any, **inputs: Any) -> Tensor:
    return projector(**inputs) if merging.in_encoder else merging.look_up(projector, inputs["input_ids"])


def _has_sparse_activations(module: nn.Module) -> bool:
    """Gemma 3n's first MLPs keep only the activations that are far above their mean."""
    return bool(vars(module).get("activation_sparsity"))


register_family(
    Family(
        model_types=["gemma3", "gemma3n", "gemma3n_text", "gemma4"],
        layers={
            "Gemma3Model": Multimodal(image=Pieces),
            "Gemma3nModel": _WithFurtherTables(["input_features_mask"], image=Pieces, audio=Clips),
            "Gemma4Model": _WithFurtherTables(
                ["image_position_ids", "video_position_ids", "num_frames_per_video", "input_features_mask"],
                image=Gemma4Images,
                video=Gemma4Frames,
                audio=Clips,
            ),
            _has_sparse_activations: Layer(
                EVERYTHING - {"tensor parallelism"}, "takes a mean over all of its features"
            ),
        },
    )
)
