"""Gathering sharded weights once, however often their modules are then called.

ZeRO-3 and FSDP2 gather a module's weights in its forward hooks, and all ranks that share the weights take part.
Those ranks may call the module unequally often: once for each tile, or not at all if no token chooses an expert.
So the hooks run once, around all the calls:

    gather  |  tile, tile, tile, ...  (no hooks)  |  release
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ringspan.nn.intercept import swapped

_GATHERERS = ("deepspeed.", "torch.distributed.fsdp.", "ringspan.nn.fsdp")


class OneCall(ExitStack):
    """To ZeRO-3 and FSDP2, all work from `self.input` up to `finish` is one call of each of the modules."""

    def __init__(self, modules: Sequence[nn.Module], x: Tensor) -> None:
        super().__init__()
        self._modules = modules
        for module in modules:
            for key, hook in list(module._forward_pre_hooks.items()):
                if not gathers(hook):
                    continue
                if key in module._forward_pre_hooks_with_kwargs:
                    (x,), _ = hook(module, (x,), {}) or ((x,), {})
                else:
                    (x,) = hook(module, (x,)) or (x,)
        self.input = x
        self.enter_context(without_gathering(modules))

    def finish(self, result: Tensor) -> Tensor:
        """Let the weights go, until the gradient of the returned tensor arrives."""
        self.close()
        for module in reversed(self._modules):
            for hook in filter(gathers, list(module._forward_hooks.values())):
                hooked = hook(module, (self.input,), result)
                # FSDP's `output_dtype` is meant for the module's own output. Its backward hook is on `result` already.
                if hooked is not None and hooked.dtype == result.dtype:
                    result = hooked
        return result


def gathers(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_GATHERERS)


def any_gathers(modules: Iterable[nn.Module]) -> bool:
    return any(gathers(hook) for module in modules for hook in module._forward_pre_hooks.values())


def without_gathering(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Suspend the hooks with which FSDP2 and ZeRO-3 gather weights. All other hooks still run."""
    return without_hooks(modules, gathers)


@contextmanager
def with_made_up_weights(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Let modules run without a collective, on random weights in place of sharded ones. It draws from torch's state."""
    with ExitStack() as stack:
        stack.enter_context(without_gathering(modules))
        for module in modules:
            weights = {name: _made_up(weight) for name, weight in module._parameters.items()}
            stack.enter_context(swapped(module, "_parameters", weights))
        yield


def _made_up(weight: Any) -> Any:
    # Experts that are spread over the ranks may not fit on one, and a trial run does not call them.
    is_fsdps = isinstance(weight, DTensor) and "expert" not in (weight.device_mesh.mesh_dim_names or ())
    if (shape := weight.shape if is_fsdps else getattr(weight, "ds_shape", None)) is None:
        return weight
    values = torch.randn(shape, device=weight.device, dtype=weight.dtype)
    return nn.Parameter(values.mul_(max(shape[-1:], default=1) ** -0.5), requires_grad=False)


@contextmanager
def without_hooks(modules: Sequence[nn.Module], is_muted: Callable[[Any], bool]) -> Iterator[None]:
    """Take some forward hooks away for a while. Hooks that are added in the meantime stay."""
    tables = (table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks))
    changed = [(table, dict(table)) for table in tables if any(map(is_muted, table.values()))]
    for table, before in changed:
        for key in [key for key, hook in before.items() if is_muted(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, before in changed:
            in_order = {key: hook for key, hook in before.items() if key in table or is_muted(hook)} | table
            table.clear()
            table.update(in_order)
