"""Finding the transformers model inside a user's wrappers, and the decoder inside that."""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ringspan.errors import UnsupportedError
from ringspan.modules.blocks import Blocks, find_blocks
from ringspan_patches.model.family import is_decoder


def has_decoder(wrapped: nn.Module, blocks: "Blocks | None" = None) -> bool:
    """Whether the work is in one transformers model that reads text through a single stack of layers."""
    if blocks is not None or not outermost_models(wrapped) or len(separate_models(wrapped)) > 1:
        return False
    path = _models_around_the_embeddings(model := transformers_model(wrapped))
    if not path or not _reads_text(path[-1]) or not all(is_decoder(each.config) for each in (model, path[-1])):
        return False
    parameters = inspect.signature(type(path[-1]).forward).parameters.values()
    takes_ids = any(each.name == "input_ids" or each.kind is each.VAR_KEYWORD for each in parameters)
    return takes_ids and not _is_a_side_part([model], wrapped)


def _is_a_side_part(models: list[nn.Module], wrapped: nn.Module) -> bool:
    """As a diffusion model's text encoder is: the trainable blocks beside it have more weights."""
    inside = {weight for model in models for weight in model.parameters()}
    beside = {x for block in find_blocks(wrapped) for x in block.parameters() if x.requires_grad and x not in inside}
    return sum(map(_size, beside)) > sum(map(_size, inside))


def _size(weight: nn.Parameter) -> int:
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves it empty


def transformers_model(wrapped: nn.Module) -> Any:
    """The model inside wrappers such as PEFT's, or else `wrapped`. One that reads text goes before any other."""
    models = outermost_models(wrapped) or [wrapped]
    return next(filter(_reads_text, models), models[0])


def separate_models(wrapped: nn.Module) -> list[nn.Module]:
    """The parts of a module that each hold one text model, such as a teacher and a student; or else the module."""
    models = list(filter(_reads_text, outermost_models(wrapped)))
    if len(models) < 2 or _is_a_side_part(models, wrapped):
        return [wrapped]
    holders = (child for child in wrapped.children() if any(map(_reads_text, outermost_models(child))))
    return [part for holder in holders for part in separate_models(holder)]


def outermost_models(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    children = module.children() if isinstance(module, nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in outermost_models(child)))


def _reads_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def path_to_decoder(model: Any) -> list[Any]:
    """The transformers models from `model` down to the innermost one that embeds the text."""
    if not (path := _models_around_the_embeddings(model)):
        raise UnsupportedError(f"{type(model).__name__} has no single embedding of text tokens to shard.")
    return path


def _models_around_the_embeddings(model: Any) -> list[Any]:
    try:
        embeddings = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return []
    return [each for each in model.modules() if isinstance(each, PreTrainedModel) and embeddings in each.modules()]
