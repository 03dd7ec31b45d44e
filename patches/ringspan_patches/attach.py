"""Finding a model's decoder, and putting the ring into it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ringspan import remedies
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import intercept
from ringspan.options import Options
from ringspan_patches.families.deepseek_v4 import intercept_compressors
from ringspan_patches.families.inkling import intercept_position_biases
from ringspan_patches.features.indexed.layers import intercept_indexers
from ringspan_patches.features.media.forward import EntranceForward
from ringspan_patches.features.optional_experts import attend_to_experts
from ringspan_patches.features.tiles import tile_modules
from ringspan_patches.model import embeddings as families
from ringspan_patches.model.attention import leave_depth_attention_alone
from ringspan_patches.model.hub_layers import prepare_for_sharded_inputs
from ringspan_patches.model.on_ring import ModelOnRing, ring_of
from ringspan_patches.model.outputs import DecoderForward, Generate
from ringspan_patches.model.step import ModelForward


def attach(wrapped: nn.Module, transport: Transport, options: Options) -> ModelOnRing:
    """Shard the model's tokens over `transport`, in place. Averaging its gradients is up to the caller.

    LlavaForConditionalGeneration    ModelForward, EntranceForward, Generate
      LlavaModel                     EntranceForward
        LlamaModel                   DecoderForward
    """
    model = transformers_model(wrapped)
    _check(model, transport, options)
    path = path_to_decoder(model)
    families.check_type(model.config.model_type)
    families.check_config(path[-1].config)

    vars(model)["_ringspan"] = ring = ModelOnRing(wrapped, path, transport, options)
    embeddings = model.get_output_embeddings()
    with_head = [module for module in path[:-1] if embeddings in module.modules()]
    intercept(ring.decoder, DecoderForward(ring))
    for module in path[:-1]:
        intercept(module, EntranceForward(ring, is_trunk=module is not model and module not in with_head))
    intercept(model, ModelForward(ring, with_head[-1] if with_head else None))
    if model.can_generate():
        intercept(model, Generate(ring), "generate")
    ring.equip = _equip
    _equip(ring)
    return ring


def _equip(ring: ModelOnRing) -> None:
    if ring.options.tile_tokens:
        tile_modules(ring.decoder, ring.options.tile_tokens)
    attend_to_experts(ring)
    modules = list(ring.decoder.modules())
    for put_on_the_ring in intercept_indexers, intercept_compressors, intercept_position_biases:
        put_on_the_ring(modules)
    leave_depth_attention_alone(modules)
    if ring.options.outputs != "whole":
        prepare_for_sharded_inputs(_after_the_layers(ring))


def _after_the_layers(ring: ModelOnRing) -> list[nn.Module]:
    """What may be called on a sharded output: the heads, and the final norm, as for the logits of an early layer."""
    owners = [model for model in ring.path[:-1] if model.config is ring.decoder.config]  # the others have encoders
    heads = [child for model in owners for child in model.children() if child not in ring.path]
    final = ring.decoder.children() if ring.options.outputs == "sharded" else ()
    return [*final, *(module for head in heads for module in head.modules())]


def _check(model: nn.Module, transport: Transport, options: Options) -> None:
    if ring_of(model):
        raise ValueError("This model is already on a ring. Parallelize it once.")
    if transport.size % options.head_parallel:
        raise ValueError(f"head_parallel={options.head_parallel} must divide cp={transport.size}.")


def transformers_model(wrapped: nn.Module) -> Any:
    """The model inside wrappers such as PEFT's. One that reads text goes before, say, an image encoder beside it."""
    if not (models := _outermost(wrapped)):
        raise ValueError(f"{type(wrapped).__name__} is not a transformers model. {remedies.other_model()}")
    return next(filter(_reads_text, models), models[0])


def separate_models(wrapped: nn.Module) -> list[nn.Module]:
    """The parts of a module that each hold one text model, such as a teacher and a student; or else the module."""
    if sum(map(_reads_text, _outermost(wrapped))) < 2:
        return [wrapped]
    holders = (child for child in wrapped.children() if any(map(_reads_text, _outermost(child))))
    return [part for holder in holders for part in separate_models(holder)]


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    children = module.children() if isinstance(module, nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in _outermost(child)))


def _reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def path_to_decoder(model: Any) -> list[Any]:
    """The transformers models from `model` down to the innermost one that embeds the text."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    path = [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    ]
    if not path:
        raise UnsupportedError(f"{type(model).__name__} has no single embedding of text tokens to shard.")
    return path
