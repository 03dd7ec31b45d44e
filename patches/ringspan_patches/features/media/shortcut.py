"""Whether a call may split the encoders' work across the ring and embed only local tokens."""

import inspect
import re
import warnings
from collections.abc import Mapping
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
from ringspan_patches.features.media.encoders import DATA, has_media, only_asks_for_gradients
from ringspan_patches.features.media.pieces import Multimodal, Pieces, UnknownFormError
from ringspan_patches.model.call import Step
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.keywords import ROLES
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import TRANSFORMERS, written_by
from ringspan_patches.model.registry import forward_author, hooked_module, is_stock, unknown_module

_WITHIN_A_PIECE = "torch.nn.modules.conv", "torch.nn.modules.pooling"


class _ObstacleError(Exception):
    """What stands in the way, to follow the model's name in a sentence."""


@torch.compiler.disable
def pieces_to_deal(ring: ModelOnRing, step: Step, model: Any, inputs: Mapping[str, Any]) -> dict[str, Pieces] | None:
    """The pieces of each kind of media in the call, or None if it must run whole. `model` holds the encoders."""
    if ring.transport.size == 1 or step.device.type == "meta":
        return None
    family = find_kind(model)
    if step.decision.path == "general":
        obstacle = "has a hook or undeclared code in its text model"
    elif not isinstance(family, Multimodal):
        obstacle = "has an encoder that ringspan does not know how to split"
    else:
        if step.decision.runs_user_code:  # it may have drawn other pixels on each rank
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


def _cut(ring: ModelOnRing, step: Step, family: Multimodal, model: Any, inputs: Mapping[str, Any]) -> dict[str, Pieces]:
    _check_code(ring, family, model)
    _check_keywords(family, model, inputs)
    _check_hooks(step, [ring.decoder])
    for table in family.tables(model):
        _check_layers(step, table)
    pieces = {}
    for kind, cut in family.cuts.items():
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


def _check_code(ring: ModelOnRing, family: Multimodal, model: Any) -> None:
    stock_classes = (cls for cls in type(model).__mro__ if cls.__module__.startswith(f"{TRANSFORMERS}models."))
    methods = {name for cls in stock_classes for name, x in vars(cls).items() if inspect.isfunction(x)}
    methods = {name for name in methods if not name.startswith("__")} | {"get_input_embeddings"}
    is_known = forward_author(model) == TRANSFORMERS and is_stock(model, *methods)
    if not is_known or getattr(model, "language_model", None) is not ring.decoder or family.needs_full_sequences(model):
        raise _ObstacleError("runs code of its own around its encoders")


def _arguments(model: nn.Module) -> list[str]:
    return list(inspect.signature(plain_method(model)).parameters)


def _check_keywords(family: Multimodal, model: nn.Module, inputs: Mapping[str, Any]) -> None:
    """A switch means the same for any share. Another keyword may describe all pieces, as `image_cu_seqlens` does."""
    given = {name for name, value in inputs.items() if value is not None and not isinstance(value, bool)}
    known = ROLES.keys() - {"inputs_embeds"} | {*DATA.values(), *family.arguments}.intersection(_arguments(model))
    if unknown := given - known:
        raise _ObstacleError(f"is given {min(unknown)!r}, which ringspan cannot split along with the encoders")
    if "input_ids" not in given or inputs.get("output_attentions"):
        raise _ObstacleError("is given no input_ids, or is asked for attention weights")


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
