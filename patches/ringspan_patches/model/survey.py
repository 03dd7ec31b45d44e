"""One walk over a model's modules at the start of a forward. All that follows reads these lists."""

from functools import cached_property
from typing import Any

from torch import nn

from ringspan.nn.intercept import keep_intercepting
from ringspan_patches.model.attention import configs_of


class LayerNames(dict[nn.Module, str]):
    def __missing__(self, module: nn.Module) -> str:
        return type(module).__name__


class Survey:
    def __init__(self, root: nn.Module, decoder: nn.Module) -> None:
        """`root` is what the caller holds: the transformers model, or a wrapper such as PEFT's."""
        self.root = root
        self.names = LayerNames({module: name for name, module in root.named_modules() if name})
        inside = f"{self.names[decoder]}." if decoder is not root else ""
        self.in_decoder: list[Any] = [module for module, name in self.names.items() if name.startswith(inside)]
        self.decoder_modules = [decoder, *self.in_decoder]
        for module in (root, *self.names):
            keep_intercepting(module)

    @cached_property
    def text_configs(self) -> list[Any]:
        return configs_of(self.decoder_modules)

    @cached_property
    def trainable(self) -> list[tuple[nn.Module, str]]:
        """Each trainable weight's module and name. Unlike the weight itself, those outlast FSDP's gathering."""
        return [
            (module, name)
            for module in (self.root, *self.names)
            for name, weight in module._parameters.items()
            if weight is not None and weight.requires_grad
        ]

    @cached_property
    def checkpoints(self) -> bool:
        """By transformers' switch, or in torch's wrapper, which accelerate uses."""
        # A module is slow to say that it lacks an attribute, so its class and its own table are asked first.
        return any(
            (name in vars(module) or hasattr(type(module), name)) and getattr(module, name)
            for module in self.decoder_modules
            for name in ("gradient_checkpointing", "checkpoint_fn")
        )
