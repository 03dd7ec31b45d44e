"""The first forward of a generation: the ring's own, on each distinct prompt, with a cache that keeps the K/V."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method, plain_method
from ringspan.nn.randomness import has_dropout
from ringspan_patches.features.generation.arguments import padding_refusal
from ringspan_patches.features.generation.cache import RingCache
from ringspan_patches.features.generation.prompts import Prompts, first_equal_rows
from ringspan_patches.features.media.deepstack import DEEPSTACK
from ringspan_patches.features.media.encoders import has_media
from ringspan_patches.features.media.merging import MergedStep
from ringspan_patches.model.attention import RingMask
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.keywords import CACHE_NAMES
from ringspan_patches.model.mixers import mixer_of
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.step import current_step, lay_out, local_inputs, run_layers


class Prefill:
    """Takes the place of the decoder's interceptor. The head then gets only each row's last hidden state."""

    def __init__(self, ring: ModelOnRing, cache: RingCache, cache_name: str) -> None:
        self.ring, self.cache, self.cache_name = ring, cache, cache_name

    def __call__(self, decoder: Any, _: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring, inputs = self.ring, Arguments(decoder, args, kwargs).named
        with current_step(ring, inputs) as step:
            assert step is not None
            step, real = step.deciding(path="fast or refuse", computes_padding=False), _real_tokens(inputs)
            firsts = self._first_equal_rows(step, inputs, real)
            is_first = firsts == torch.arange(len(firsts), device="cpu")
            inputs["attention_mask"] = _with_padding(inputs.get("attention_mask"), real & is_first[:, None])
            shard = lay_out(ring, step, inputs, may_share=False)
            if shard.batch.packed:
                raise UnsupportedError("A prompt is packed with several documents. Pass each as a separate sequence.")
            self.cache.begin_prefill(prompts := Prompts(shard, firsts))
            local = local_inputs(ring, step, shard, inputs) | {self.cache_name: self.cache, "use_cache": True}
            random_state = torch.get_rng_state()  # the layers move it on if they draw, on any device
            outputs = run_layers(ring, step, shard, plain_method(decoder), local)
        if not is_first.all() and ring.on_any_rank(not random_state.equal(torch.get_rng_state()), step.device):
            raise UnsupportedError(
                f"{type(decoder).__name__} draws random numbers although it has no dropout, so equal prompts cannot "
                "share their prefill. Call model.eval() first, or use model.generate."
            )
        self.cache.end_prefill(prompts)
        caches = {name: value for name, value in outputs.items() if value is self.cache}
        return type(outputs)(last_hidden_state=prompts.last_tokens(outputs[0][0], 1), **caches)

    def _first_equal_rows(self, step: Step, inputs: Mapping[str, Any], real: Tensor) -> Tensor:
        ring, modules = self.ring, step.survey.decoder_modules
        ring.findings.look_up(ring.decoder, step.survey, inputs)  # it marks the layers that run on gathered rows
        has_unread_media = isinstance(step, MergedStep) and has_media(step.inputs)  # their features are on other ranks
        if has_unread_media or any(map(has_dropout, modules)) or any(map(_keeps_its_own_state, modules)):
            return torch.arange(len(real), device="cpu")
        firsts = first_equal_rows(tokens_of(inputs), [real, *_by_row(step, inputs, real.shape)])
        return ring.first_ranks(firsts, step.device)  # embeddings may round differently on each rank


def _real_tokens(inputs: Mapping[str, Any]) -> Tensor:
    """[rows, length] on the host. A model around the decoder may have made the masks already."""
    mask = inputs.get("attention_mask")
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    padding = mask.padding if isinstance(mask, RingMask) else mask
    if padding is None:
        return torch.ones(tokens_of(inputs).shape[:2], dtype=torch.bool, device="cpu")
    if reason := padding_refusal(padding):
        raise UnsupportedError(reason)
    return padding.cpu().bool()


def _with_padding(mask: Any, real: Tensor) -> Any:
    if isinstance(mask, dict):
        return {kind: _with_padding(each, real) for kind, each in mask.items()}
    return replace(mask, padding=real) if isinstance(mask, RingMask) else real


def _by_row(step: Step, inputs: Mapping[str, Any], shape: torch.Size) -> Iterator[Tensor | Sequence[Tensor]]:
    """All that may tell one row from another. Token types shape the masks, and need not reach the decoder."""
    for name, value in (*inputs.items(), *step.inputs.items()):
        if name == "position_ids" and value is not None:
            yield value.expand(*value.shape[:-2], *shape).movedim(-2, 0)
        elif name == DEEPSTACK and value is not None:
            counts = inputs["visual_pos_masks"].sum(1).tolist()
            yield from (features.split(counts) for features in value)
        elif isinstance(value, Tensor) and value.shape[:2] == shape:
            yield value


def _keeps_its_own_state(module: nn.Module) -> bool:
    """Only the state in the cache can be copied from a prompt's first row to its others."""
    mixer = mixer_of(module)
    return bool(
        mixer and mixer.gathered and not CACHE_NAMES & inspect.signature(plain_method(module)).parameters.keys()
    )
