"""Keeping replicas in step when only some of them have images, video or audio.

An encoder is whatever a model has beside its text decoder and its head. FSDP and ZeRO would wait inside it for a
replica that has only text. So the encoders count as one call that all replicas make, up to the decoder:

    with an image    gather | encoder, projector | release | decoder
    text only        gather |                    | release | decoder
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ringspan.comm.collectives import with_whole_gradient
from ringspan.comm.host_link import any_rank
from ringspan.comm.transport import Transport
from ringspan.nn.averaging import Averaging, OptionalCall
from ringspan.nn.gathering import any_gathers, without_gathering
from ringspan.nn.intercept import swapped
from ringspan_patches.model.keywords import ROLES
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import TRANSFORMERS, written_by

DATA = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


def encoders_of(module: nn.Module, path: Sequence[nn.Module], head: nn.Module | None) -> list[nn.Module]:
    """All modules in the encoders that `module` holds itself. `path` leads from the model down to its decoder."""
    trees = (list(child.modules()) for child in module.children() if child not in path)
    return [each for tree in trees if head not in tree for each in tree]


def encoder_weights(ring: ModelOnRing) -> list[Tensor]:
    """The weights that only images, video or audio use."""
    around = [module for module in ring.path if module.config is not ring.decoder.config]
    head = ring.model.get_output_embeddings()
    holders = [each for module in around for each in (module, *encoders_of(module, ring.path, head))]
    return [weight for holder in holders for weight in holder.parameters(recurse=False)]


def has_media(inputs: Mapping[str, Any]) -> bool:
    own_keywords = [value for name, value in inputs.items() if name not in ROLES]
    return any(isinstance(value, Tensor) for value in tree_leaves(own_keywords))


def with_whole_gradients(inputs: Mapping[str, Any], ring: Transport, device: torch.device) -> dict[str, Tensor]:
    """Pixels or audio that ask for a gradient. Each rank finds a part of it, and no DDP or FSDP will add those up."""
    asking = _asking_for_gradients(inputs)
    if not (asking and torch.is_grad_enabled()):
        return {}
    places = torch.arange(ring.size, device=device).split(1)  # each rank uses its own view
    views = {name: x.expand(ring.size, *x.shape) for name, x in asking.items()}
    return {name: with_whole_gradient(x, places, ring)[ring.rank] for name, x in views.items()}


def enter_encoders(
    module: nn.Module,
    encoders: list[nn.Module],
    inputs: Mapping[str, Any],
    replicas: Transport,
    averaging: Averaging,
    device: torch.device,
    is_trunk: bool,
) -> OptionalCall | None:
    """Begin that call, unless no replica could be kept waiting."""
    holders = [module, *encoders]
    weights = (weight for holder in holders for weight in holder.parameters(recurse=False))
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    if not any_gathers(encoders) and not (trains and averaging.brings_zeros_in_the_graph):
        return OptionalCall([], holders, averaging, device) if trains else None

    any_media, passes_gradient = any_rank([has_media(inputs), _passes_gradient(encoders, inputs)], replicas, device)
    if not any_media:
        return None
    # ZeRO-3 would gather a trunk's own weights, such as a learned newline, when its output gets a gradient. A loss in
    # tiles goes round that output.
    zero_3_trunk = is_trunk and any(hasattr(weight, "ds_id") for weight in module.parameters(recurse=False))
    call = OptionalCall(holders if zero_3_trunk else encoders, holders, averaging, device, passes_gradient)
    for layer in encoders:
        if "_gradient_checkpointing_func" in vars(layer):
            # A recompute must not gather by itself, and a reentrant one would hand in its gradients early.
            quietly = partial(checkpoint, use_reentrant=False, context_fn=partial(_recompute_contexts, layer))
            call.enter_context(swapped(layer, "_gradient_checkpointing_func", quietly))
    return call


def only_asks_for_gradients(hook: Any) -> bool:
    """Gradient checkpointing puts this hook on every input embedding, also an encoder's."""
    is_named = getattr(hook, "__name__", "") == "make_inputs_require_grads"
    return is_named and written_by(hook, TRANSFORMERS, "peft.", "trl.")


def _passes_gradient(encoders: list[nn.Module], inputs: Mapping[str, Any]) -> bool:
    """Whether the backward will go through the encoders even if they are frozen."""
    hooks = (hook for module in encoders for hook in module._forward_hooks.values())
    return any(map(only_asks_for_gradients, hooks)) or bool(_asking_for_gradients(inputs))


def _asking_for_gradients(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: x for name in DATA.values() if isinstance(x := inputs.get(name), Tensor) and x.requires_grad}


def _recompute_contexts(layer: nn.Module) -> tuple[Any, Any]:
    return nullcontext(), without_gathering(list(layer.modules()))
