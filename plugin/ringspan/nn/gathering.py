"""Gathering sharded weights once for many calls of the modules that own them.

ZeRO-3 and FSDP2 gather in a module's forward hooks, and all ranks that share the weight take part.
Those ranks hold unequal numbers of tiles, so the hooks run once around all tiles and not in each.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ringspan.nn.override import swapped

_GATHERERS = ("deepspeed.", "torch.distributed.fsdp.")


def begin_call(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    """Gather the weights. All work from the returned `x` up to `end_call` counts as one call of each module."""
    for module in modules:
        for key, hook in _pick(module._forward_pre_hooks, gathering=True).items():
            if key in module._forward_pre_hooks_with_kwargs:
                (x,), _ = hook(module, (x,), {}) or ((x,), {})
            else:
                (x,) = hook(module, (x,)) or (x,)
    return x


def end_call(modules: Sequence[nn.Module], x: Tensor, result: Tensor) -> Tensor:
    """Let the weights go, until the gradient of the returned `result` arrives."""
    for module in reversed(modules):
        for hook in _pick(module._forward_hooks, gathering=True).values():
            hooked = hook(module, (x,), result)
            # FSDP's `output_dtype` is meant for the module's own output. Its backward hook is on `result` already.
            if hooked is not None and hooked.dtype == result.dtype:
                result = hooked
    return result


@contextmanager
def without_gathering(modules: Sequence[nn.Module]) -> Iterator[None]:
    """For the calls in between. All other hooks, such as tensor parallelism's, still run."""
    with ExitStack() as stack:
        for module in modules:
            for name in "_forward_pre_hooks", "_forward_hooks":
                stack.enter_context(swapped(module, name, _pick(getattr(module, name), gathering=False)))
        yield


def _pick(hooks: Mapping[int, Any], gathering: bool) -> dict[int, Any]:
    return {key: hook for key, hook in hooks.items() if _gathers(hook) == gathering}


def _gathers(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_GATHERERS)
