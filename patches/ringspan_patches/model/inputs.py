"""The decoder's arguments: checking them, reading them as a batch of documents, and taking this rank's part."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.comm.host_memory import Offloader
from ringspan.errors import UnsupportedError
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.attention import NeedsGeneralPath, ring_masks
from ringspan_patches.model.batch import READY_MADE_MASK, Batch, check_ids, is_ready_made, read_batch, tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.documents import PlainModel, keeps_cache
from ringspan_patches.model.embeddings import check_embeddings, check_positions, needs_highest_position
from ringspan_patches.model.keywords import CACHE_NAMES, REFUSALS, ROLES, Role, is_on
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.masks import IRREGULAR_MASK, has_intervals
from ringspan_patches.model.mixers import mixer_of
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.shard import Shard


def check_inputs(step: Step, inputs: Mapping[str, Any]) -> None:
    given = {**inputs, "output_attentions": inputs.get("output_attentions", step.decoder.config.output_attentions)}
    if not step.decision.runs_user_code and all(step.inputs.get(name) is None for name in CACHE_NAMES):
        given |= dict.fromkeys(CACHE_NAMES)  # a stock model may make an empty one, which the layers do without
    for name, refusal in REFUSALS.items():
        if is_on(given.get(name)):
            raise UnsupportedError(refusal)
    vocabulary = getattr(step.decoder.get_input_embeddings(), "num_embeddings", None)
    if inputs.get("input_ids") is not None and vocabulary:
        check_ids("input_ids", tokens_of(step.on_host(inputs)), vocabulary)


def check_masks(inputs: Mapping[str, Any]) -> None:
    """For those that a model around the decoder has made."""
    if is_ready_made(mask := inputs.get("attention_mask")):
        raise NeedsGeneralPath(READY_MADE_MASK)
    if not all(has_intervals(made.function) for made in ring_masks(mask)):
        raise NeedsGeneralPath(IRREGULAR_MASK.format("The decoder"))


def check_padding(ring: ModelOnRing, step: Step, inputs: Mapping[str, Any]) -> None:
    """Raise `NeedsGeneralPath` if a layer without the capability "padding" would meet some on the bare shard."""
    if not (layers := [layer for layer in step.survey.in_decoder if "padding" not in kind_of(layer).supports]):
        return
    mask = step.on_host(_with_a_plain_mask(inputs)).get("attention_mask")
    if not isinstance(mask, Tensor) or mask.is_meta or mask.ndim != 2 or mask.all():
        layers = []
    elif not step.decision.computes_padding:  # skipped padding still matters to a recurrence that would run over it
        layers = list(filter(mixer_of, layers)) if (mask.bool().int().diff() > 0).any() else []
    if layers and step.decision.path == "fast or refuse":
        raise NeedsGeneralPath(
            f"{step.survey.names[layers[0]]} {kind_of(layers[0]).description}, so it cannot compute padded positions "
            "under tensor or pipeline parallelism, or beside split encoders. Pad on the right, set the labels that "
            f"padding would predict to -100, and, if your code ignores the outputs there, set "
            f"{remedies.option('skip_padding', True)}."
        )
    # The two paths gather weights in different orders.
    if step.decision.path == "fast" and ring.on_any_replica(bool(layers), step.device):
        raise NeedsGeneralPath("A layer of this model does not support padding. Pass sequences of equal length.")


def read_inputs(step: Step, inputs: Mapping[str, Any], findings: Findings) -> Batch:
    inputs = step.on_host(_with_a_plain_mask(inputs))
    if step.decision.path == "general" and is_ready_made(inputs.get("attention_mask")):  # it alone says what is seen
        inputs |= {"attention_mask": None, "position_ids": None}
    # The probe cannot tell for positions with several axes. Those that have one for the text do read it.
    reads_positions = findings.separates_documents or getattr(inputs.get("position_ids"), "ndim", 2) == 3
    has_cache = any(inputs.get(name) is not None for name in CACHE_NAMES)
    caching = has_cache or keeps_cache(step.decoder, inputs.get("use_cache"))
    plain = PlainModel("flash" in step.attention, caching, reads_positions)
    batch = read_batch(inputs, findings.default_positions, plain, skip_padding=not step.decision.computes_padding)
    layer_names = {layer: step.survey.names[layer] for layer in step.survey.in_decoder}
    check_positions(layer_names, batch.positions)
    check_embeddings(layer_names)
    if batch.packed_by_positions_alone and not reads_positions:
        raise UnsupportedError(
            f"position_ids mark packed documents, but in one process {type(step.decoder).__name__} would let them "
            "see each other. Pass cu_seq_lens_q to keep them apart."
        )
    return batch


def _with_a_plain_mask(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    made = ring_masks(inputs.get("attention_mask"))
    return {**inputs, "attention_mask": made[0].padding} if made else inputs


def make_shard(
    step: Step,
    batch: Batch,
    inputs: Mapping[str, Any],
    kind: Callable[..., Shard] = Shard,
    may_need_a_spare: bool = True,
) -> Shard:
    spare = may_need_a_spare and needs_highest_position(step.decoder.config) and step.decision.path != "general"
    return kind(batch, step.transport, step.options, tokens_of(inputs).device, step.survey, spare, _offloader(step))


def _offloader(step: Step) -> Offloader | None:
    if not (step.options.offload and step.decoder.training and torch.is_grad_enabled()):
        return None
    if not step.survey.checkpoints:
        raise ValueError(
            "offload moves activation checkpoints to the host, but this model makes none. "
            f"{remedies.checkpointing()}, or turn off offload."
        )
    return Offloader()


def take_local_inputs(step: Step, shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
    local = {
        name: _local_value(step, shard, name, value)
        for name, value in inputs.items()
        if ROLES.get(name) not in (Role.BOUNDARY, Role.FOR_THE_LOSS) and name not in CACHE_NAMES
    }
    positions = shard.positions
    mask: Any = inputs.get("attention_mask")
    if not ring_masks(mask):  # any mask stops transformers from taking zigzag positions for packing
        is_key = shard.batch.is_key
        mask = positions.new_ones(1, len(shard.slots)).long() if is_key is None else shard.take(is_key).long()
    elif isinstance(mask, dict):
        mask = {kind: replace(made, owner=shard) for kind, made in mask.items()}
    else:
        mask = replace(mask, owner=shard)
    return local | {"position_ids": positions, "attention_mask": mask, "use_cache": False, "return_dict": True}


def _local_value(step: Step, shard: Shard, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.shape[:2] != shard.batch.real.shape:
        raise UnsupportedError(
            f"{name} is {list(value.shape)}, not {list(shard.batch.real.shape)} like the tokens, "
            "so ringspan cannot tell how to shard it."
        )
    if isinstance(value, ShardedTensor):
        return shard.take_sharded(value)
    # Users' code may have made it from whole values, even from the decoder's output, which need whole gradients.
    if step.decision.runs_user_code or step.inputs.get(name) is not None:
        value = shard.with_whole_gradient(value)
    return shard.take(value)
