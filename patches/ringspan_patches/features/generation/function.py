"""`ringspan.generate`."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from ringspan.comm.host_link import gather_on_host
from ringspan.comm.timeline import working
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.intercept import Method, intercepting, plain_method, swapped
from ringspan_patches.features.generation.arguments import (
    CACHE_NAMES,
    by_name,
    compare_ranks,
    reasons_to_refuse,
    resolved_config,
)
from ringspan_patches.features.generation.loop import Loop, StreamsOnlyThePrompt
from ringspan_patches.features.generation.unsharded import UnshardedGenerate
from ringspan_patches.model.embeddings import needs_highest_position
from ringspan_patches.model.on_ring import ModelOnRing, ring_of
from ringspan_patches.model.registry import undeclared_hooks, undeclared_modules


def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`model.generate`, with the prefill and the KV cache sharded across the ring. Every rank of the ring must call it.

    Where the weights are sharded, as under FSDP or ZeRO-3, all replicas must call, each with its prompts.

    Args:
        model: A causal language model that is on a ring, or a wrapper around one, such as PEFT's or DeepSpeed's.
        *args: Those of `model.generate`.
        **kwargs: Those of `model.generate`, such as `input_ids`, `attention_mask`, `max_new_tokens` and `do_sample`.
            They must be the same on all ranks of the ring, except for `streamer`. Pad prompts on the left.

    Returns:
        What `model.generate` returns in one process under the first rank's seed, on every rank of the ring. With
        `return_dict_in_generate`, the result has no cache.

    Raises:
        ValueError: The model is not on a ring.
        UnsupportedError: The model or an argument cannot work on the ring, such as `num_beams` or a custom cache.
        RingError: The ranks of a ring have different arguments.
    """
    ring = _find_ring(model)
    if ring.is_pipeline_stage or not ring.model.can_generate():
        raise UnsupportedError(next(reasons_to_refuse(ring, {})))
    # PEFT's generate has arguments of its own, while DDP has no generate at all.
    caller: Any = next(module for module in model.modules() if _generates_with(module, ring))
    if isinstance(caller, FSDPModule) and caller is not ring.model and "generate" not in vars(caller):
        # It goes round its own forward, which gathers the weights.
        register_fsdp_forward_method(cast(nn.Module, caller), "generate")
    with intercepting(ring.model, GenerateOnRing(ring, kwargs), "generate"):
        return caller.generate(*args, **kwargs)


def _find_ring(model: nn.Module) -> ModelOnRing:
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"generate needs a model, not a {type(model).__name__}. A pipeline cannot generate.")
    if (ring := next(filter(None, map(ring_of, model.modules())), None)) is None:
        raise ValueError("generate needs a model that has been through `parallelize`, or been prepared after `enable`.")
    return ring


def _generates_with(module: nn.Module, ring: ModelOnRing) -> bool:
    return hasattr(type(module), "generate") and ring.model in module.modules()


class GenerateOnRing:
    """Takes the place of the interceptor that would run `generate` unsharded."""

    def __init__(self, ring: ModelOnRing, of_the_wrapper: Mapping[str, Any] | None = None) -> None:
        """A wrapper, such as PEFT's, may keep some of its keywords to itself."""
        self.ring, self._of_the_wrapper = ring, dict(of_the_wrapper or {})

    def __call__(self, model: Any, _: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring, arguments = self.ring, by_name(args, kwargs)
        device = ring.device_for(arguments)
        compare_ranks(ring, given := self._of_the_wrapper | arguments, device)
        self._refuse_everywhere(next(reasons_to_refuse(ring, given), None), device)
        if _has_undeclared_code(ring, device):
            return self._unsharded(model, arguments, device)

        loop, config = Loop(ring, device, arguments.get("streamer")), resolved_config(model, arguments)
        # A cache changes no result, unless RoPE would turn the earlier keys anew as the row grows.
        if not config.use_cache and not needs_highest_position(ring.decoder.config):
            arguments = _with_cache(arguments)
        if ring.replicas_in_step():
            arguments["synced_gpus"] = True  # a replica that is done must go on serving its weights
        if loop.streamer is not None:
            arguments["streamer"] = StreamsOnlyThePrompt(loop.streamer)
        with ExitStack() as stack:
            stack.enter_context(working("generate", throughout=True))
            stack.enter_context(loop.attached())
            stack.enter_context(_uncompiled(ring.root))
            if config.num_return_sequences in (None, 1):  # else the loop needs the images' features to repeat them
                stack.enter_context(swapped(model, "_supports_mm_encoder_outputs", lambda: False))
            result = plain_method(model, "generate")(**arguments)
        loop.require_use()
        if isinstance(result, dict):  # this rank's part of the cache is of no use to a caller
            return type(result)(**{name: value for name, value in result.items() if name not in CACHE_NAMES})
        return result

    def _unsharded(self, model: Any, arguments: dict[str, Any], device: torch.device) -> Any:
        """The ring's cache is filled from the bare shard, which such code must not see."""
        warnings.warn(
            "The decoder has a hook or undeclared code, so every rank generates on its own, with the full KV cache.",
            PerformanceWarning,
            stacklevel=1,
        )
        self.ring.follow_the_first_ranks_draws(device)
        return UnshardedGenerate(self.ring)(model, plain_method(model, "generate"), **arguments)

    def _refuse_everywhere(self, reason: str | None, device: torch.device) -> None:
        """Replicas that share their weights would wait for one that has refused."""
        ring = self.ring
        if replicas := ring.replicas_in_step():
            refusing = gather_on_host(torch.tensor(int(reason is not None), device="cpu"), replicas, device)
            if reason is None and refusing.any():
                rank = replicas.names[int(refusing.argmax())]
                reason = f"Rank {rank}, which shares these weights, has refused its call of generate. Read its error."
        if reason is not None:
            raise UnsupportedError(reason)


def _has_undeclared_code(ring: ModelOnRing, device: torch.device) -> bool:
    """Whether the decoder has undeclared code or a hook, on any rank that must make the same calls as this one."""
    modules = list(ring.decoder.modules())
    found = undeclared_modules(modules, ring.decoder.config._attn_implementation or "eager")
    return ring.on_any_replica(ring.on_any_rank(bool(found) or any(map(undeclared_hooks, modules[1:])), device), device)


def _with_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    """transformers warns of a setting that comes beside a generation config."""
    if arguments.get("generation_config") is None or "use_cache" in arguments:
        return arguments | {"use_cache": True}
    config = copy.deepcopy(arguments["generation_config"])
    config.use_cache = True
    return arguments | {"generation_config": config}


def _uncompiled(model: nn.Module) -> AbstractContextManager[Any]:
    """The cache's shape changes with each token, which would use up the recompiles that training needs."""
    is_compiled = any(module._compiled_call_impl or hasattr(module, "_orig_mod") for module in model.modules())
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
