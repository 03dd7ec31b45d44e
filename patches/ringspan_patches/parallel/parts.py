"""Calling a part of a model by hand, such as its trunk, its embeddings, its final norm or its head.

FSDP and DDP act only around the root's forward. So to them, such a call is made to look like one of the root.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import OnRing


class PartCalls(Feature):
    """Hooks on the modules outside the stacks of layers. Inside a call of the whole model they do nothing."""

    def __init__(self, ring: OnRing, root: nn.Module) -> None:
        """`root` is the module that FSDP or DDP was given."""
        self._ring = ring
        self.running: nn.Module | None = None
        self._blocks = set(ring.blocks)
        for part in dict.fromkeys([*_parts(ring.root, self._blocks), *ring.blocks]):
            if part is not root:
                part.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                part.register_forward_hook(self._leave, always_call=True)

    def _enter(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._ring.running is None and self.running is None:
            return self._enter_by_hand(part, args, kwargs)
        return None

    @torch.compiler.disable
    def _enter_by_hand(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if part in self._blocks and torch._C._current_autograd_node() is not None:  # a recompute
            return None
        if (arguments := self._ring.averaging.enter_part(args, kwargs)) is not None:
            self.running = part
        return arguments

    def _leave(self, part: nn.Module, args: object, outputs: Any) -> None:
        if self.running is part:
            self.running = None
            self._ring.averaging.leave_part(outputs)


def allow_part_calls(ring: OnRing, root: nn.Module) -> None:
    if not ring.find(PartCalls):
        ring.add(PartCalls(ring, root))


def _parts(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if not isinstance(module, nn.ModuleList) and module not in blocks and any(True for _ in module.parameters()):
        yield module
        for child in module.children():
            yield from _parts(child, blocks)
