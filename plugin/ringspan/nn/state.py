"""A module's state besides its weights: buffers, counters and switches."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.nn.intercept import swapped

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = list, dict, set, deque
_NUMBERS = bool, int, float, str


def _data(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that a forward might change. DeepSpeed keeps its own counts, and ringspan its own lists."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN
        and not name.startswith(("ds_", "applied_pre_backward", "_external_params", "_ringspan"))
        and (value is None or isinstance(value, (Tensor, *_NUMBERS, *_CONTAINERS)))
    }


@contextmanager
def leaving_no_trace(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a trial run: afterwards, buffers, observers and counters are as they were. It records no gradients."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        # autocast would hand its cached casts, which are cut off from the weights, to the real run.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for module in modules:
            stack.enter_context(_on_scratch_state(module))
        yield


@contextmanager
def _on_scratch_state(module: nn.Module) -> Iterator[None]:
    """Tensors are swapped for copies, so the real ones are never written to. Containers are refilled in place."""
    data, buffers = _data(module), dict(module._buffers)
    contents = {name: copy.copy(value) for name, value in data.items() if isinstance(value, _CONTAINERS)}
    # A router's bias is often a weight that the forward itself updates.
    own_weights = (weight for weight in module._parameters.values() if type(weight) is nn.Parameter)
    biases = [(weight, weight.clone()) for weight in own_weights if weight.ndim <= 1 and not weight.requires_grad]
    vars(module).update({name: value.clone() for name, value in data.items() if isinstance(value, Tensor)})
    module._buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for name, value in _data(module).items():
            if name not in data and not isinstance(value, bool):  # transformers notes so that it has added hooks
                del vars(module)[name]
        vars(module).update(data)
        for name, before in contents.items():
            _refill(data[name], before)
        _refill(module._buffers, buffers)
        for weight, values in biases:
            if weight.shape == values.shape and weight.untyped_storage().nbytes():  # unless it was gathered or freed
                weight.data.copy_(values)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


class Settings:
    """The modules' switches at this moment, such as their mode and their active adapters.

    Work that the backward repeats must see those of the forward, whatever the caller has switched in between.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._values = [
            (module, name, copy.copy(value))
            for module in modules
            for name, value in _data(module).items()
            if _is_setting(value)
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name, value in self._values:
                if vars(module).get(name) != value:
                    stack.enter_context(swapped(module, name, value))
            yield


def _is_setting(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(item, _NUMBERS) for item in items)
