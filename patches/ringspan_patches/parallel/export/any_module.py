"""The saving methods of a module that is not from transformers, such as diffusers' or sentence-transformers'."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from ringspan.comm.failures import fail_on_all_ranks, rank_and_world
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, intercept, swapped
from ringspan_patches.parallel.export.gathering import ShardedStateDict

_METHODS = "save_pretrained", "save_lora_adapter"
_IS_GATHERED = "_ringspan_is_gathered"  # an attribute of a module inside `saving_from`


def save_on_rank_0(module: nn.Module, device: torch.device | None) -> None:
    """With a `device` the weights are sharded, and are gathered through it."""
    for name in _METHODS:
        if hasattr(type(module), name):
            intercept(module, _SaveOnRank0(device), name)


class _SaveOnRank0:
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def __call__(self, module: nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        is_first, call = rank_and_world()[0] == 0, _without_forwards(module)(partial(save, *args, **kwargs))
        if self._device is None or kwargs.get("state_dict") is not None or _IS_GATHERED in vars(module):
            return call() if is_first else None
        state, whole = ShardedStateDict(module, None, set()), {}
        for name in dict.fromkeys(entry.first_name for entry in state.entries.values()):
            if (gathered := state.gather(name, self._device)) is not None and is_first:
                whole[name] = gathered.cpu()
        with fail_on_all_ranks(OSError, "Rank 0 could not save the model. "):
            if is_first:
                with saving_from({name: whole[entry.first_name] for name, entry in state.entries.items()}, module):
                    call()
        return None


@contextmanager
def _without_forwards(module: nn.Module) -> Iterator[None]:
    """A saving method may call the model, as for the examples of a model card. Alone, rank 0 would hang in that."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError("The model cannot run while it is saved, because only rank 0 saves it.")

    with swapped(module, "forward", refuse), ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(refuse, prepend=True))  # before FSDP gathers
        yield


@contextmanager
def saving_from(state: dict[str, torch.Tensor], module: nn.Module) -> Iterator[None]:
    """A saving method reads `state_dict()`, also of parts, and may call `to` first. Both act on `state` meanwhile."""

    def cast(dtype: torch.dtype | None = None) -> nn.Module:
        state.update({name: x.to(dtype=dtype) for name, x in state.items() if x.is_floating_point()})
        return module

    def below(prefix: str, /, *_: object, **__: object) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}

    with swapped(module, _IS_GATHERED, True), swapped(module, "to", cast), ExitStack() as parts:
        for path, part in module.named_modules():
            parts.enter_context(swapped(part, "state_dict", partial(below, path and f"{path}.")))
        yield
