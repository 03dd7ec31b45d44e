"""Finding a decoder's routed experts. transformers stacks those of a layer along the first axis of a few weights."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.errors import UnsupportedError
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.hub_layers import has_hub_kernel
from ringspan_patches.model.layers import StackedExperts
from ringspan_patches.model.registry import unknown_module

_REMEDY = "Use expert_parallel=1."


@dataclass(frozen=True)
class Stack:
    """One layer's experts. The model calls `outer`, which is `experts` or an adapter around it."""

    name: str
    block: nn.Module  # the parent, which also has the router
    outer: nn.Module
    experts: Any
    count: int

    @cached_property
    def goes_by_place(self) -> bool:
        """Whether it gets no routing, but [experts x tokens, width] with zeros where a token chose another expert."""
        return isinstance(kind := find_kind(self.experts), StackedExperts) and kind.gets_no_routing

    @property
    def adapters(self) -> list[Any]:
        """PEFT wraps the experts once for each weight that it adapts."""
        return [module for module in self.outer.modules() if _adapts_a_weight(module)]

    def is_stacked(self, weight: Tensor) -> bool:
        """Otherwise it serves all experts, as a norm after them does."""
        is_flattened = isinstance(kind := find_kind(self.experts), StackedExperts) and kind.is_flattened
        return is_flattened or (weight.ndim > 1 and len(weight) == self.count)

    def check_code(self) -> None:
        if has_hub_kernel(self.block):
            raise UnsupportedError(
                f"A hub kernel runs the entire block around {self.name}, and needs all of its experts. "
                "Load the model with use_kernels=False."
            )
        if unknown := unknown_module(self.experts.modules()):
            raise UnsupportedError(
                f"{self.name} runs code that ringspan does not know, in its {type(unknown).__name__}, so it might not "
                f"work on a part of the experts. {_REMEDY}"
            )


def find_stacks(decoder: nn.Module, size: int) -> list[Stack]:
    """It refuses those that cannot be split `size` ways."""
    stacks = list(_stacks(decoder, ""))
    for stack in stacks:
        _check(stack, size)
    for layer in decoder.modules():
        parts = set(layer.modules()) if isinstance(layer, GradientCheckpointingLayer) else set()
        if len(names := [stack.name for stack in stacks if stack.outer in parts]) > 1:
            raise UnsupportedError(
                f"A layer has both {names[0]} and {names[1]}, so a rank's tokens might call only one. {_REMEDY}"
            )
    return stacks


def refuse_dense(model: nn.Module) -> UnsupportedError:
    return UnsupportedError(
        f"expert_parallel needs a module that stacks a layer's experts, and {type(model).__name__} has none. {_REMEDY}"
    )


def _stacks(parent: nn.Module, prefix: str) -> Iterator[Stack]:
    for name, outer in parent.named_children():
        experts: Any = outer
        while _adapts_a_weight(experts):
            experts = experts.base_layer
        if hasattr(experts, "num_experts") and any(cls.__name__.endswith("Experts") for cls in type(experts).__mro__):
            yield Stack(prefix + name, parent, outer, experts, experts.num_experts)
        else:
            yield from _stacks(outer, f"{prefix}{name}.")


def _adapts_a_weight(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and hasattr(module, "parameter_name")


def _check(stack: Stack, size: int) -> None:
    experts, weights = stack.experts, list(stack.experts.parameters())
    described = f"{stack.name}, a {type(experts).__name__},"
    _, *arguments = inspect.signature(type(experts).forward).parameters
    if not any(map(stack.is_stacked, weights)) or len(arguments) != (1 if stack.goes_by_place else 3):
        raise UnsupportedError(f"{described} does not stack its experts and take each token's choices. {_REMEDY}")
    is_plain = (
        type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1 for weight in weights
    )
    if not all(is_plain) or any(buffer.ndim for buffer in experts.buffers()):
        raise UnsupportedError(f"{described} has quantized weights or buffers, which cannot be split. {_REMEDY}")
    if not all(hasattr(adapter, "get_delta_factors") for adapter in stack.adapters):
        raise UnsupportedError(f"{described} has an adapter other than LoRA. {_REMEDY}")
    stack.check_code()
    if stack.count % size:
        raise ValueError(f"expert_parallel={size} does not divide the {stack.count} experts. Choose a size that does.")
