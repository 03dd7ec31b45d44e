"""Blocks that choose among a list of modules, as some mixtures of experts do. A rank's few tokens may skip one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.nn.averaging import OptionalCall
from ringspan.nn.gathering import any_gathers
from ringspan.nn.intercept import Method, intercept_once
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.weight_hooks import MAY_BE_SKIPPED

_LISTS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class OptionalExperts(Feature):
    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    def equip(self, modules: list[nn.Module]) -> None:
        for block in _choosing_blocks(self.ring.decoder, in_layer=False):
            intercept_once(block, ChoosingForward(self.ring))
            for module in block.modules():
                vars(module)[MAY_BE_SKIPPED] = True


def _choosing_blocks(parent: nn.Module, in_layer: bool) -> Iterator[nn.Module]:
    """The outermost modules inside a layer that are, or hold, a list. An adapter's lists are the same on all ranks."""
    for module in parent.children():
        if type(module).__module__.startswith("peft."):
            continue
        is_called = type(module).forward is not nn.Module.forward
        if in_layer and is_called and any(isinstance(each, _LISTS) for each in (module, *module.children())):
            yield module
        else:
            yield from _choosing_blocks(module, in_layer or isinstance(parent, nn.ModuleList))


class ChoosingForward:
    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    @torch.compiler.disable
    def __call__(self, block: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        _, *parts = holders = list(block.modules())
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if x is None or not (torch.is_grad_enabled() or any_gathers(parts)):
            return forward(*args, **kwargs)
        with OptionalCall(parts, holders, self.ring.averaging, x.device, x.requires_grad) as call:
            outputs = forward(*args, **kwargs)
            if isinstance(outputs, Tensor):
                return call.finish_before(outputs)
            return call.finish_before(outputs[0]), *outputs[1:]
