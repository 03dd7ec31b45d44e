"""Seeing the plain model through the wrappers that PEFT puts around its modules.

q_proj                 LoRA's layer         lm_head                     a module to save
  base_layer           the plain q_proj       original_module           the plain lm_head
  lora_A, lora_B, ...  one for each adapter   modules_to_save.default   a copy for each adapter
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


class NamedModule(NamedTuple):
    """A module under the name that it has in the plain model. Copies to save share their original's name."""

    name: str
    module: Any
    parent: Any
    adapter: Any  # LoRA's layer around it, or None


def is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and "base_layer" in module._modules


def is_module_to_save(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and "modules_to_save" in module._modules


def plain_places(module: Any, name: str = "", parent: Any = None, adapter: Any = None) -> Iterator[NamedModule]:
    """Like `named_modules`. A wrapper of another kind is a module like any other."""
    if is_lora(module):
        yield from plain_places(module.base_layer, name, parent, adapter or module)
    elif is_module_to_save(module):
        for each in (module.original_module, *module.modules_to_save.values()):
            yield from plain_places(each, name, parent)
    else:
        yield NamedModule(name, module, parent, adapter)
        for part, child in module.named_children():
            yield from plain_places(child, f"{name}.{part}" if name else part, module)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Inside, the model has only its plain modules, under their plain names."""
    removed = []
    for place in list(plain_places(model)):
        if place.parent is not None:
            part = place.name.rpartition(".")[2]
            if is_lora(wrapper := place.parent._modules[part]) or is_module_to_save(wrapper):
                removed.append((place.parent, part, wrapper))
                place.parent._modules[part] = place.module  # an original comes before its copies
    try:
        yield
    finally:
        for parent, part, wrapper in removed:
            parent._modules[part] = wrapper


def matrices_that_peft_never_saves(model: nn.Module) -> set[str]:
    """The names of the layers' own matrices, which are most of the model. Of a plain model, none."""
    adapters = set(model.peft_config) if hasattr(model, "get_base_model") else set()  # type: ignore[arg-type]
    layers = (each for each in model.named_modules() if adapters and isinstance(each[1], GradientCheckpointingLayer))
    weights = (each for name, layer in layers for each in layer.named_parameters(name))
    return {name for name, weight in weights if weight.ndim > 1 and adapters.isdisjoint(name.split("."))}
