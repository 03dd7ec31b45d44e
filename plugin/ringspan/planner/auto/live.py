"""What the planner's model needs to know about a running job: its shape, its dtypes and what it has allocated."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.integrations import deepspeed

from ringspan.comm.host_memory import memory_of
from ringspan.costs.hardware import GIB, USABLE, Hardware
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.options import Budget
from ringspan.planner.auto.footprint import Load
from ringspan.planner.job import FP32, Job, Training
from ringspan.planner.read_shape import read_shape
from ringspan.planner.shape import Shape
from ringspan_patches.model.call import Step
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.shard import Shard

_ADAPTER_INPUT = FP32 + 1  # bytes for each feature: a copy, and dropout's mask
_USABLE_OF_THE_REST = 0.95  # of what NCCL and other processes have left


def shape_of(model: Any) -> Shape:
    try:
        # With a ZeRO-3 config at hand, transformers would shard even a model on the meta device.
        with swapped(deepspeed, "_hf_deepspeed_config_weak_ref", None), torch.random.fork_rng(devices=[]):
            return read_shape(copy.deepcopy(model.config))
    except (ValueError, UnsupportedError) as cause:
        raise UnsupportedError(
            f"The option `memory` cannot estimate the activations of {type(model).__name__}. "
            f"Leave it out, and turn on activation checkpointing. {cause}"
        ) from None


def budget_of(memory: Budget, device: torch.device) -> float:
    """The bytes that torch may allocate."""
    if isinstance(memory, int | float):
        return memory * GIB
    if device.type != "cuda":
        return USABLE * memory_of(device) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    free, total = torch.cuda.mem_get_info(device)
    return min(USABLE * total, _USABLE_OF_THE_REST * (free + torch.cuda.memory_reserved(device)))


def load_of(ring: ModelOnRing, shape: Shape, step: Step, shard: Shard) -> Load:
    names, kind = step.survey.names, shard.device.type
    trained = [(names[module], module._parameters[name]) for module, name in step.survey.trainable]
    adapters = [weight for name, weight in trained if weight is not None and "lora_A" in name]
    stored = _itemsize(ring.decoder)
    autocasts = kind != "meta" and torch.is_autocast_enabled(kind)
    itemsize = torch.get_autocast_dtype(kind).itemsize if autocasts else stored
    return Load(
        job=Job(shape, Hardware.of(shard.device), Training(lora=bool(adapters))),
        cp=shard.transport.size,
        tp=ring.tensor_parallel.size if ring.tensor_parallel else 1,
        tokens=len(shard.slots),
        logits=_tokens_with_logits(ring, step) * shape.vocabulary,
        sends_latent=shard.sends_latents,
        itemsize=itemsize,
        casts_weights=itemsize < stored,
        adapter_inputs=_ADAPTER_INPUT
        * sum(getattr(each, "ds_shape", each.shape)[-1] for each in adapters)
        / shape.layers,
        gathers_weights=ring.gathers_weights(),
        new_gradients=local_bytes(weight for weight in trained_weights(step) if weight.grad is None),
    )


def trained_weights(step: Step) -> set[Any]:
    return {module._parameters[name] for module, name in step.survey.trainable}


def local_bytes(weights: Iterable[Tensor]) -> int:
    """Of this rank's shards, under FSDP and ZeRO-3."""
    parts = (x._local_tensor if isinstance(x, DTensor) else getattr(x, "ds_tensor", x) for x in weights)
    return sum(part.numel() * part.element_size() for part in parts)


def _itemsize(decoder: Any) -> int:
    """Of the hidden states. By now FSDP has gathered the weights outside the layers, in its compute dtype."""
    outside = (weight for child in decoder.children() for weight in child.parameters(recurse=False))
    sizes = (weight.element_size() for weight in outside if weight.is_floating_point())
    return min(sizes, default=FP32)


def _tokens_with_logits(ring: ModelOnRing, step: Step) -> int:
    given = (step.inputs.get(name) for name in ("input_ids", "inputs_embeds"))
    tokens = next((x for x in given if isinstance(x, Tensor)), None)
    if tokens is None or step.decision.head not in ("outputs", "loss", "logprobs"):
        return 0
    if ring.model.get_output_embeddings() is None:
        return 0
    kept = step.inputs.get("logits_to_keep")
    count = len(tokens) * min(tokens.shape[1], kept if isinstance(kept, int) and kept else tokens.shape[1])
    return -(-count // ring.transport.size) if step.decision.outputs == "sharded" else count
