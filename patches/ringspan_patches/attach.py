"""Finding a model's decoder, and putting the ring into it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ringspan import remedies
from ringspan.comm.topology import Topology
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import intercept
from ringspan.options import Options
from ringspan_patches.features.generation.unsharded import UnshardedGenerate
from ringspan_patches.features.hub_kernels import HubKernelsAfterTheLayers
from ringspan_patches.features.indexed.layers import IndexedAttention
from ringspan_patches.features.latent.route import LatentAttention
from ringspan_patches.features.media.forward import Media, OuterForward
from ringspan_patches.features.optional_experts import OptionalExperts
from ringspan_patches.features.prefixes.sharing import PrefixSharing
from ringspan_patches.features.recurrent.layers import RecurrentLayers
from ringspan_patches.features.reporting import WorkCounter
from ringspan_patches.features.tiles import Tiling
from ringspan_patches.model.family import refuse_unsupported
from ringspan_patches.model.on_ring import ModelOnRing, ring_of
from ringspan_patches.model.step import DecoderForward, ModelForward


def attach(
    wrapped: nn.Module,
    transport: Transport,
    options: Options,
    topology: Topology | None = None,
    replicas: Transport | None = None,
) -> ModelOnRing:
    """Shard the model's tokens over `transport`, in place. Averaging its gradients is up to the caller.

    By default the ring is the whole job. `replicas` reaches one rank of each ring. The interceptors go here:

    the model with its head      ModelForward, OuterForward
      a model with encoders      OuterForward
        the decoder              DecoderForward
    """
    model, topology = transformers_model(wrapped), topology or Topology(1, 1, transport.size, 1)
    _check(model, transport, options)
    path = path_to_decoder(model)
    refuse_unsupported(model.config, path[-1].config)

    vars(model)["_ringspan"] = ring = ModelOnRing(wrapped, path, transport, options, replicas, topology.pp > 1)
    embeddings = model.get_output_embeddings()
    with_head = [module for module in path[:-1] if embeddings in module.modules()]
    intercept(ring.decoder, DecoderForward(ring))
    for module in path[:-1]:
        intercept(module, OuterForward(ring, is_trunk=module is not model and module not in with_head))
    intercept(model, ModelForward(ring, with_head[-1] if with_head else None))
    if model.can_generate():
        intercept(model, UnshardedGenerate(ring), "generate")
    for feature in (
        *(Tiling(options.tile_tokens), OptionalExperts(ring), HubKernelsAfterTheLayers(ring)),
        *(RecurrentLayers(), IndexedAttention(), LatentAttention(ring), Media(), PrefixSharing(ring)),
        WorkCounter(ring, topology.pp * topology.cp * topology.tp),
    ):
        ring.add(feature)
    ring.equip()
    return ring


def enable_activation_checkpointing(model: Any) -> None:
    """By whichever name this version of transformers has for it."""
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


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
