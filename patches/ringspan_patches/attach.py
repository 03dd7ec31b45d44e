"""Putting the ring into a model: into its decoder if it has one from transformers, and else around its blocks."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ringspan.comm.topology import Topology
from ringspan.comm.transport import Alone, Transport
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.modules.blocks import Blocks, find_blocks
from ringspan.modules.entries import find_entries
from ringspan.nn.intercept import Method, intercept, intercept_once
from ringspan.options import Options
from ringspan_patches.features.dynamic.pooling import Pooling
from ringspan_patches.features.dynamic.step import PooledDecoderForward
from ringspan_patches.features.generation.unsharded import UnshardedGenerate
from ringspan_patches.features.hub_kernels import HubKernelsAfterTheLayers
from ringspan_patches.features.indexed.layers import IndexedAttention
from ringspan_patches.features.latent.route import LatentAttention
from ringspan_patches.features.media.forward import Media, OuterForward
from ringspan_patches.features.optional_experts import OptionalExperts
from ringspan_patches.features.prefixes.sharing import PrefixSharing
from ringspan_patches.features.recurrent.layers import RecurrentLayers
from ringspan_patches.features.reporting import TokenCounter, WorkCounter
from ringspan_patches.features.tiles import Tiling
from ringspan_patches.model.family import find_kind, refuse_unsupported
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.layers import ModuleLayer
from ringspan_patches.model.locate import has_decoder, outermost_models, path_to_decoder, transformers_model
from ringspan_patches.model.on_ring import ModelOnRing, OnRing, any_ring_of
from ringspan_patches.model.step import DecoderForward, ModelForward
from ringspan_patches.modules.on_ring import ModuleOnRing
from ringspan_patches.modules.step import ModuleForward


def attach(
    wrapped: nn.Module,
    transport: Transport,
    options: Options,
    topology: Topology | None = None,
    replicas: Transport | None = None,
    blocks: "Blocks | None" = None,
) -> OnRing:
    """Shard the model's tokens over `transport`, in place. Averaging its gradients is up to the caller.

    By default the ring is the whole job. `replicas` reaches one rank of each ring.
    """
    topology = topology or Topology(1, 1, transport.size, 1)
    check_attachable(wrapped, topology, options, blocks)
    if has_decoder(wrapped, blocks):
        return _attach_to_decoder(wrapped, transport, options, topology, replicas)
    return _attach_to_module(wrapped, find_blocks(wrapped, blocks), transport, options, replicas)


def attach_dynamically(
    wrapped: nn.Module, options: Options, ranks: Transport, pool: Transport, machine: int
) -> ModelOnRing:
    """For a model with a decoder, of which each of the data-parallel `ranks` has a batch of its own."""
    topology = Topology(1, ranks.size, 1, 1)
    check_attachable(wrapped, topology, options)
    replicas = ranks if ranks.size > 1 else None
    return _attach_to_decoder(
        wrapped, Alone(), options, topology, replicas, partial(Pooling, pool=pool, machine=machine)
    )


def check_attachable(wrapped: nn.Module, topology: Topology, options: Options, blocks: "Blocks | None" = None) -> None:
    if not isinstance(wrapped, nn.Module):
        raise ValueError(f"The model must be a torch.nn.Module, not {type(wrapped).__name__}.")
    is_a_decoder = has_decoder(wrapped, blocks)
    if any(map(any_ring_of, [transformers_model(wrapped)] if is_a_decoder else wrapped.modules())):
        raise ValueError("This model is already on a ring. Parallelize it once.")
    if topology.cp % options.head_parallel:
        raise ValueError(f"head_parallel={options.head_parallel} must divide cp={topology.cp}.")
    for model in outermost_models(wrapped):
        refuse_unsupported(model.config)
    sizes = {"tp": topology.tp, "pp": topology.pp, "expert_parallel": options.expert_parallel}
    if not is_a_decoder and (name := next((name for name, size in sizes.items() if size > 1), None)):
        raise UnsupportedError(
            f"{name}={sizes[name]} needs a decoder-only transformers model, and {type(wrapped).__name__} is not one. "
            "Use dp and cp alone."
        )
    if options.memory and (not is_a_decoder or topology.pp > 1):
        what = "a pipeline's micro-batches" if is_a_decoder else f"{type(wrapped).__name__}, which is not a decoder"
        raise UnsupportedError(
            f"memory={options.memory!r} cannot estimate the activations of {what}. "
            "Leave it out, and turn on activation checkpointing."
        )


def _attach_to_module(
    root: nn.Module, blocks: list[nn.Module], transport: Transport, options: Options, replicas: Transport | None
) -> ModuleOnRing:
    if unused := [name for name in ("tile_tokens", "offload") if getattr(options, name)]:
        warnings.warn(
            f"{' and '.join(unused)} can save memory only in a decoder-only transformers model, and "
            f"{type(root).__name__} is not one.",
            PerformanceWarning,
            stacklevel=1,
        )
    vars(root)["_ringspan_module"] = ring = ModuleOnRing(root, blocks, transport, options, replicas)
    entries, is_block = dict(find_entries(root, blocks)), set(blocks).__contains__
    for module in root.modules():
        if isinstance(kind := find_kind(module), ModuleLayer):
            kind.equip_on(module, ring)
        has_blocks = any(map(is_block, module.modules())) and type(module).forward is not nn.Module.forward
        if module is root or has_blocks or module in entries:
            intercept(module, ModuleForward(ring, entries.get(module), begins_steps=module is root or has_blocks))
    ring.add(TokenCounter(ring))
    return ring


def _attach_to_decoder(
    wrapped: nn.Module,
    transport: Transport,
    options: Options,
    topology: Topology,
    replicas: Transport | None,
    make_pooling: Callable[[ModelOnRing], Pooling] | None = None,
) -> ModelOnRing:
    """The interceptors go here:

    the model with its head      ModelForward, OuterForward
      a model with encoders      OuterForward
        the decoder              DecoderForward
    """
    path = path_to_decoder(model := transformers_model(wrapped))
    ring = ModelOnRing(wrapped, path, transport, options, replicas, topology.pp > 1)
    auto_memory = _auto_memory(ring)  # it may refuse the model, which is still untouched
    vars(model)["_ringspan"] = ring
    embeddings = model.get_output_embeddings()
    with_head = [module for module in path[:-1] if embeddings in module.modules()]
    if make_pooling:
        ring.keeps_own_batch = True
        ring.add(pooling := make_pooling(ring))
    intercept(ring.decoder, PooledDecoderForward(ring, pooling) if make_pooling else DecoderForward(ring))
    for module in path[:-1]:
        intercept(module, OuterForward(ring, is_trunk=module is not model and module not in with_head))
    intercept(model, ModelForward(ring, with_head[-1] if with_head else None))
    if model.can_generate():
        intercept(model, UnshardedGenerate(ring), "generate")
    for feature in (
        *(Tiling(options.tile_tokens), OptionalExperts(ring), HubKernelsAfterTheLayers(ring)),
        *(RecurrentLayers(), IndexedAttention(), LatentAttention(ring), Media(), PrefixSharing(ring)),
        *auto_memory,
        WorkCounter(ring, topology.pp * topology.cp * topology.tp),
    ):
        ring.add(feature)
    ring.equip()
    return ring


def _auto_memory(ring: ModelOnRing) -> list[Feature]:
    if not ring.options.memory:
        return []
    from ringspan.planner.auto.feature import AutoMemory  # only this option needs the planner

    return [AutoMemory(ring)]


def enable_activation_checkpointing(model: Any) -> None:
    """By whichever name transformers or diffusers has for it, or else around each block."""
    for name in "activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing":
        if hasattr(model, name):
            getattr(model, name)()
            return
    for block in find_blocks(model):
        intercept_once(block, _checkpointed)


def _checkpointed(block: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
