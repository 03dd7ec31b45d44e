"""Generation in online trainers. The ranks of a ring sample together, so they must make the same calls.

Equal seeds are not enough for that: kernels, tools, environments and judges may answer differently each time. So every
rank runs them, and all go on with the first rank's answer:

    _generate:   prompts -> sample -> tools -> sample -> ...   ->   rewards
                         ^         ^        ^         ^        ^            ^   the first rank's value, on all ranks
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.intercept import intercepting
from ringspan.nn.randomness import drawing_again_after_an_error
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function, wrap_method

# TRL's trainers share no code for this, but they share these names. A trainer has those that it needs.
_GENERATING_METHODS = "_generate", "_maybe_generate", "_fill_buffer"
_REWARDING_METHODS = "_calculate_rewards", "_calculate_rewards_from_functions"
_SOURCES_OF_TOKENS = "_tokenize_prompts", "_generate_single_turn", "_get_tool_suffix_ids"
TURN_METHODS = *_SOURCES_OF_TOKENS, "_tool_call_loop"


@dataclass(frozen=True)
class _Rollout:
    """A running call of a trainer's generating method."""

    trainer: Any
    own_code: str | None  # that of the user's which may take the ranks different ways


_rollout: _Rollout | None = None


def keep_in_step(trainer: Any) -> None:
    for name in _GENERATING_METHODS:
        wrap_method(trainer, name, partial(_roll_out, trainer))
    for name in _SOURCES_OF_TOKENS:
        wrap_method(trainer, name, _follow_if_in_step)
    for name in _REWARDING_METHODS:
        wrap_method(trainer, name, _follow_the_first_rank)


def ranks_are_in_step() -> bool:
    """Whether all ranks of the ring are known to be here, with the same prompts. In a callback they may not be."""
    return _rollout is not None and _rollout.own_code is None


def _roll_out(trainer: Any, plain: Function, *args: Any, **kwargs: Any) -> Any:
    global _rollout
    before, _rollout = _rollout, _Rollout(trainer, _own_code(trainer))
    try:
        return _follow_the_first_rank(plain, *args, **kwargs)
    finally:
        _rollout = before


def _own_code(trainer: Any) -> str | None:
    from ringspan_patches.model.provenance import written_by

    if getattr(trainer, "rollout_func", None) is not None:
        return "rollout_func"
    loops = (name for name in ("_generate_single_turn", "_tool_call_loop") if hasattr(trainer, name))
    return next((name for name in loops if not written_by(getattr(trainer, name), "trl.")), None)


def _follow_if_in_step(plain: Function, *args: Any, **kwargs: Any) -> Any:
    return _follow_the_first_rank(plain, *args, **kwargs) if ranks_are_in_step() else plain(*args, **kwargs)


def _follow_the_first_rank(plain: Function, *args: Any, **kwargs: Any) -> Any:
    result = plain(*args, **kwargs)
    if ring := current_ring():
        result, generator = ring.first_ranks((result, torch.get_rng_state()))
        torch.set_rng_state(generator)  # it shuffles the completions into micro-batches
    return result


@contextmanager
def unwrap_for_the_ring(plain: Function, wrapped: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """During a rollout, the `generate` of the model that it yields is `ringspan.generate`."""
    with plain(wrapped, *args, **kwargs) as model, ExitStack() as stack:
        # A rollout_func is the user's own loop, where `model.generate` means what it means anywhere else.
        if (ring := current_ring()) and _rollout and _rollout.own_code != "rollout_func":
            on_ring: Any
            (on_ring,) = ring.attach(model)
            stack.callback(_forget_the_order_of_modules, wrapped)
            if hasattr(on_ring, "decoder"):  # any other model decodes on every rank
                stack.enter_context(intercepting(on_ring.model, partial(_sample, _rollout, on_ring), "generate"))
            if getattr(_rollout.trainer, "use_transformers_continuous_batching", False):
                _warn_of_whole_rows(_rollout.trainer, "Turn use_transformers_continuous_batching off for long prompts.")
        yield model


def _sample(rollout: _Rollout, on_ring: Any, model: Any, whole: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Generate on the ring. If that is refused, warn and let each rank generate by itself."""
    from ringspan_patches.features.generation.function import GenerateOnRing

    if rollout.own_code:
        reason = f"Its own {rollout.own_code} may run different code on different ranks. Call ringspan.generate in it."
    else:
        try:
            with drawing_again_after_an_error(on_ring.device_for(kwargs)):
                return GenerateOnRing(on_ring)(model, whole, *args, **kwargs)
        except UnsupportedError as refusal:  # it comes on all ranks
            reason = f"ringspan.generate has refused: {refusal}"
    _warn_of_whole_rows(rollout.trainer, reason)
    return whole(*args, **kwargs)


def _forget_the_order_of_modules(engine: Any) -> None:
    """Reset ZeRO-3's prefetch order. After decoding, it would free the head before the loss has its gradient.

    TRL sees to this itself, unless `ds3_gather_for_generation` is off.
    """
    optimizer = getattr(engine, "optimizer", None)
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    if coordinator is not None and not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def _warn_of_whole_rows(trainer: Any, reason: str) -> None:
    """Warn once that each rank generates alone. Python's filter forgets whenever a library changes the filters."""
    if trainer.accelerator.is_main_process and reason not in (given := vars(trainer).setdefault("_warned_of", set())):
        given.add(reason)
        warnings.warn(
            f"In {type(trainer).__name__}, each rank generates by itself, with the full KV cache. {reason}",
            PerformanceWarning,
            stacklevel=1,
        )
