"""The arguments of `generate`: those that the ring refuses, and the ranks' comparison of the rest."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from ringspan import remedies
from ringspan.comm.agreement import require_agreement
from ringspan_patches.model.keywords import CACHE_NAMES, is_on
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.on_ring import ModelOnRing

_LOOP_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # without self and **kwargs
_KNOWN_CACHE_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_OR_WHOLE = "or call model.generate, which runs unsharded on each rank."
_REFUSED = {  # as arguments, or in the generation config
    **dict.fromkeys(sorted(CACHE_NAMES), "holds full sequences, but each rank caches only its own tokens"),
    "adapter_names": "selects an adapter for each sequence, but the ring joins all sequences into one",
    "assistant_model": "checks several tokens in a step and takes some back, but the ring decodes one at a time",
    "custom_generate": "replaces the loop that keeps the ranks on the same tokens",
    "output_attentions": "needs attention weights, which the ring never builds",
    "output_hidden_states": "needs the full prompt's hidden states, which no rank has",
    "prefill_chunk_size": "splits the prompt into chunks, but the ring has already sharded it",
    "token_healing": "starts a generation of its own inside this one",
    **dict.fromkeys(
        ("cu_seq_lens_q", "seq_idx"), "packs several documents into a sequence, which has only one next token"
    ),
}


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_LOOP_ARGUMENTS, args, strict=False)) | dict(kwargs)


def resolved_config(model: Any, arguments: Mapping[str, Any]) -> GenerationConfig:
    """The arguments over the model's own defaults, as the loop will see them."""
    settings = {name: value for name, value in arguments.items() if name not in _LOOP_ARGUMENTS}
    return model._prepare_generation_config(arguments.get("generation_config"), **settings)[0]


def reasons_to_refuse(ring: ModelOnRing, arguments: Mapping[str, Any]) -> Iterator[str]:
    """It sends no message, and runs no forward."""
    model, name = ring.model, type(ring.model).__name__
    if ring.is_pipeline_stage:
        yield "The model is cut into pipeline stages, which cannot generate. Save it, and load it with pp=1."
    if not model.can_generate():
        yield f"{name} has no language-model head to generate with. Load it with AutoModelForCausalLM."
    for layer_name, layer in model.named_modules():
        if "decoding" not in kind_of(layer).supports:
            yield f"{layer_name} {kind_of(layer).description}, so the ring cannot decode with it. Use model.generate."
    if type(model)._sample is not GenerationMixin._sample or not _has_a_known_cache(ring):
        yield f"{name} has a loop or a cache of its own, which the ring cannot shard. Use model.generate."

    config = resolved_config(model, arguments)
    for argument, cause in _REFUSED.items():
        if is_on(arguments.get(argument, getattr(config, argument, None))):
            yield f"{argument} {cause}. Leave it out, {_OR_WHOLE}"
    if (config.num_beams or 1) > 1:
        yield f"num_beams={config.num_beams} needs beam search, which the ring cannot run. Set it to 1, {_OR_WHOLE}"
    if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        yield f"These arguments ask for {mode.value}. On the ring, use greedy search or sampling, {_OR_WHOLE}"
    if (kind := arguments.get("cache_implementation", config.cache_implementation)) not in (None, "dynamic", "hybrid"):
        yield f"cache_implementation={kind!r} holds full sequences. Pass cache_implementation=None, {_OR_WHOLE}"
    if config.guidance_scale not in (None, 1) and ring.replicas is not None and ring.gathers_weights():
        yield (
            "guidance_scale calls the model a second time in each step, which a replica that has finished would not "
            "join to gather the weights. Leave it out, or use dp=1."
        )
    if reason := padding_refusal(mask := arguments.get("attention_mask")):
        yield reason
    prompts = (arguments.get(name) for name in ("inputs_embeds", "input_ids", "inputs"))
    tokens = next((x for x in prompts if isinstance(x, Tensor)), None)
    if isinstance(mask, Tensor) and tokens is not None and mask.shape != tokens.shape[:2]:
        yield f"attention_mask is {list(mask.shape)}, but the tokens are {list(tokens.shape[:2])}. They must match."


def padding_refusal(mask: Any) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return "A ready-made attention_mask cannot be sharded. Pass a [batch, length] padding mask."
    if not mask[:, -1:].all():
        return (
            "A prompt ends in padding, where the ring computes nothing to predict its next token from. "
            'Pad on the left: set the tokenizer\'s padding_side to "left".'
        )
    return None


def _has_a_known_cache(ring: ModelOnRing) -> bool:
    if not ring.model._supports_default_dynamic_cache():
        return False
    return all(type(layer).__name__ in _KNOWN_CACHE_LAYERS for layer in DynamicCache(config=ring.decoder.config).layers)


def compare_ranks(ring: ModelOnRing, arguments: Mapping[str, Any], device: torch.device) -> None:
    """Raise on all ranks unless they have the same arguments. A streamer may be on some only."""
    given = {name: value for name, value in sorted(arguments.items()) if value is not None and name != "streamer"}
    outline = {
        "which arguments of generate they give": list(given),
        "model.generation_config": _comparable(getattr(ring.model, "generation_config", None)),
    }
    remedy = f"Every rank of a ring must call generate with the same arguments: {remedies.same_batch()}"
    for ranks in filter(None, (ring.transport, ring.tensor_parallel)):
        require_agreement(outline, ranks, device, remedy)
    for ranks in filter(None, (ring.transport, ring.tensor_parallel)):
        require_agreement({name: _comparable(value) for name, value in given.items()}, ranks, device, remedy)


def _comparable(value: Any, is_nested: bool = False) -> object:
    """An object counts by its class, because its printed form may hold an address."""
    if isinstance(value, Tensor):
        return tuple(value.shape) if is_nested else value
    if isinstance(value, GenerationConfig):
        value = {name: each for name, each in value.to_dict().items() if not name.startswith("_")}
    if isinstance(value, Mapping):
        return sorted((repr(key), _comparable(each, is_nested=True)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_comparable(each, is_nested=True) for each in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__
