"""The saving methods of a module that is not from transformers, such as one of diffusers'."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ringspan.comm.failures import fail_on_all_ranks, rank_and_world
from ringspan.nn.intercept import Method, intercept, swapped
from ringspan_patches.parallel.export.gathering import ShardedStateDict

_METHODS = "save_pretrained", "save_lora_adapter"


def save_on_rank_0(module: nn.Module, device: torch.device | None) -> None:
    """With a `device` the weights are sharded, and are gathered through it."""
    for name in _METHODS:
        if hasattr(type(module), name):
            intercept(module, _SaveOnRank0(device), name)


class _SaveOnRank0:
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def __call__(self, module: nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        is_first, call = rank_and_world()[0] == 0, partial(save, *args, **kwargs)
        if self._device is None or kwargs.get("state_dict") is not None:
            return call() if is_first else None
        state, whole = ShardedStateDict(module, None, set()), {}
        for name in dict.fromkeys(entry.first_name for entry in state.entries.values()):
            if (gathered := state.gather(name, self._device)) is not None and is_first:
                whole[name] = gathered.cpu()
        with fail_on_all_ranks(OSError, "Rank 0 could not save the model. "):
            if is_first:
                _save_with({name: whole[entry.first_name] for name, entry in state.entries.items()}, module, call)
        return None


def _save_with(state: dict[str, torch.Tensor], module: nn.Module, save: Method) -> None:
    """The methods read the weights from `state_dict()`, and may call `to` first. Both act on `state` meanwhile."""

    def cast(dtype: torch.dtype | None = None) -> nn.Module:
        state.update({name: x.to(dtype=dtype) for name, x in state.items() if x.is_floating_point()})
        return module

    with swapped(module, "state_dict", lambda *_, **__: dict(state)), swapped(module, "to", cast):
        save()
