"""Whether a call may split the encoders' work across the ring and embed only local tokens."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringspan import remedies
from ringspan.comm.agreement import require_agreement
from ringspan.comm.host_link import any_rank
from ringspan.errors import PerformanceWarning
from ringspan.nn.gathering import any_gathers, without_hooks
from ringspan.nn.intercept import plain_method
from ringspan_patches.features.media import pieces as forms
from ringspan_patches.features.media.encoders import DATA, has_media, only_asks_for_gradients
from ringspan_patches.features.media.pieces import Pieces, UnknownFormError
from ringspan_patches.model.call import Step
from ringspan_patches.model.keywords import ROLES
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import TRANSFORMERS, forward_author, hooked_module, unknown_module, written_by

Cut = Callable[[Any, Tensor, Mapping[str, Any]], Pieces]

# The forward of each of these only moves vectors about, which is all that addresses allow. Read one before adding it.
_QWEN: dict[str, Cut] = {"image": forms.QwenImages, "video": forms.QwenVideos}
_FAMILIES: dict[str, dict[str, Cut]] = {
    **dict.fromkeys(("Qwen2VLModel", "Qwen2_5_VLModel", "Qwen3VLModel", "Qwen3VLMoeModel"), _QWEN),
    **dict.fromkeys(("Qwen3_5Model", "Qwen3_5MoeModel"), _QWEN),
    "Gemma3Model": {"image": Pieces},
    "Gemma3nModel": {"image": Pieces, "audio": forms.Clips},
    "Gemma4Model": {"image": forms.Gemma4Images, "video": forms.Gemma4Frames, "audio": forms.Clips},
    "LlavaModel": {"image": forms.llava_images},
    "LlavaNextModel": {"image": forms.CroppedImages},
    "LlavaNextVideoModel": {"image": forms.CroppedImages, "video": forms.JoinedFrames},
    "LlavaOnevisionModel": {"image": forms.CroppedImages, "video": forms.OneVisionFrames},
    "VideoLlavaModel": {"image": Pieces, "video": forms.Frames},
    "Mistral3Model": {"image": forms.PixtralImages},
    "InternVLModel": {"image": Pieces},
}
# What may come with the media. Ready-made vectors, such as `inputs_embeds`, could not be merged with addresses.
_DESCRIPTIONS = (
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_sizes", "image_sizes_videos"),
    *("batch_num_images", "image_position_ids", "video_position_ids", "num_frames_per_video", "input_features_mask"),
    *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
)
_WITHIN_A_PIECE = "torch.nn.modules.conv", "torch.nn.modules.pooling"


class _ObstacleError(Exception):
    """What stands in the way, to follow the model's name in a sentence."""


@torch.compiler.disable
def pieces_to_deal(ring: ModelOnRing, step: Step, model: Any, inputs: Mapping[str, Any]) -> dict[str, Pieces] | None:
    """The pieces of each kind of media in the call, or None if it must run whole. `model` holds the encoders."""
    if ring.transport.size == 1 or step.device.type == "meta":
        return None
    family = next((cls for cls in reversed(type(model).__mro__) if cls.__name__ in _FAMILIES), None)
    if step.is_general:
        obstacle = "has a hook or undeclared code in its text model"
    elif family is None:
        obstacle = "has an encoder that ringspan does not know how to split"
    else:
        if step.runs_own_code:  # it may have drawn other pixels on each rank
            tensors = {name: x if isinstance(x := inputs.get(name), Tensor) else None for name in _arguments(model)}
            remedy = f"Give every rank of a ring the same media: {remedies.same_batch()}"
            require_agreement(tensors, ring.transport, step.device, remedy, step.copies)
        pieces, obstacle = None, "has a hook or an input on another rank that rules out splitting its encoders"
        try:
            pieces = _cut(ring, step, family, model, inputs)
        except _ObstacleError as error:
            obstacle = str(error)
        if not _anywhere(ring, step, pieces is None):
            return pieces
    if has_media(inputs):
        warnings.warn(
            f"{type(model).__name__} {obstacle}. The result is exact, but every rank runs the encoders on all images, "
            "video and audio, and embeds every token, which costs time and memory.",
            PerformanceWarning,
            stacklevel=1,
        )
    return None


def _anywhere(ring: ModelOnRing, step: Step, holds: bool) -> bool:
    """Replicas that share weights must also go the same way, because the two ways gather them in different orders."""
    holds = ring.on_any_rank(holds, step.device)
    if ring.replicas is None or not any_gathers(step.survey.decoder_modules):
        return holds
    return any_rank([holds], ring.replicas, step.device)[0]


def _cut(ring: ModelOnRing, step: Step, family: type, model: Any, inputs: Mapping[str, Any]) -> dict[str, Pieces]:
    _check_code(ring, family, model)
    _check_keywords(model, inputs)
    _check_hooks(step, [ring.decoder])
    for table in _tables(ring, model):
        _check_layers(step, table)
    pieces = {}
    for kind, cut in _FAMILIES[family.__name__].items():
        if (data := inputs.get(DATA[kind])) is None:
            continue
        try:
            if not (isinstance(data, Tensor) and data.ndim > 1 and data.numel()):
                raise UnknownFormError
            pieces[kind] = cut(model, data, step.on_host(inputs))
        except UnknownFormError:
            raise _ObstacleError(f"is given {DATA[kind]} in a form that ringspan cannot split") from None
        for name, child in model.named_children():
            if child is not ring.decoder and ("audio" in name) == (kind == "audio"):
                _check_layers(step, child)
                _check_encoder(child, pieces[kind])
    return pieces


def _check_code(ring: ModelOnRing, family: type, model: Any) -> None:
    names = [name for name, value in vars(family).items() if inspect.isfunction(value) and not name.startswith("__")]
    methods = [plain_method(model, name) for name in (*names, "get_input_embeddings")]
    methods += filter(None, [getattr(ring.decoder, "get_per_layer_inputs", None)])
    is_stock = forward_author(model) == TRANSFORMERS and all(written_by(method, TRANSFORMERS) for method in methods)
    if not is_stock or getattr(model, "language_model", None) is not ring.decoder:
        raise _ObstacleError("runs code of its own around its encoders")


def _arguments(model: nn.Module) -> list[str]:
    return list(inspect.signature(plain_method(model)).parameters)


def _check_keywords(model: nn.Module, inputs: Mapping[str, Any]) -> None:
    """A switch means the same for any share. Another keyword may describe all pieces, as `image_cu_seqlens` does."""
    given = {name for name, value in inputs.items() if value is not None and not isinstance(value, bool)}
    known = ROLES.keys() - {"inputs_embeds"} | {*DATA.values(), *_DESCRIPTIONS}.intersection(_arguments(model))
    if unknown := given - known:
        raise _ObstacleError(f"is given {min(unknown)!r}, which ringspan cannot split along with the encoders")
    if "input_ids" not in given or inputs.get("output_attentions"):
        raise _ObstacleError("is given no input_ids, or is asked for attention weights")


def _tables(ring: ModelOnRing, model: Any) -> list[nn.Module]:
    """The modules that embed token IDs. Gemma has several."""
    gemma = (getattr(model, name, None) for name in ("embed_vision", "embed_audio"))
    per_layer = getattr(ring.decoder, "embed_tokens_per_layer", None)
    return [table for table in (model.get_input_embeddings(), per_layer, *gemma) if table is not None]


def _check_layers(step: Step, root: nn.Module) -> None:
    modules = list(root.modules())
    # A batch norm is in neither list.
    if unknown := unknown_module(each for each in modules if not written_by(plain_method(each), *_WITHIN_A_PIECE)):
        name = step.survey.names[unknown]
        raise _ObstacleError(f"has {name}, a {type(unknown).__name__}, which may mix the images or tokens of a batch")
    _check_hooks(step, modules)


def _check_hooks(step: Step, modules: list[nn.Module]) -> None:
    with without_hooks(modules, only_asks_for_gradients):
        if hooked := hooked_module(modules):
            raise _ObstacleError(f"has a hook on {step.survey.names[hooked]}")


def _check_encoder(root: nn.Module, pieces: Pieces) -> None:
    for config in (each.config for each in root.modules() if isinstance(each, PreTrainedModel)):
        if not re.fullmatch(pieces.encoders, config.model_type) or config.output_attentions:
            raise _ObstacleError(f"has a {config.model_type} encoder, which ringspan does not know how to split")
