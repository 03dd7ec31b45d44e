"""The registry of declared code: the only code that ever sees a bare shard, [1, local tokens, ...].

Declared are the layers and hooks of the libraries below, and whatever a user has passed to `declare`.
A subclass that overrides code is not declared, and neither is a library's class whose functions have been patched.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ringspan.nn.intercept import plain_method
from ringspan_patches.model.hub_layers import hub_authors
from ringspan_patches.model.provenance import DECLARED, authors, declared_code

_LIBRARIES = {
    *("torch", "transformers", "peft", "bitsandbytes", "liger_kernel", "kernels", "ringspan", "ringspan_patches"),
    *("accelerate", "deepspeed", "trl"),  # they wrap layers, split their weights, and hook them
    *("fla", "causal_conv1d", "mamba_ssm", "flash_attn", "einops", "numpy", "triton"),  # stock layers call these
    *sys.stdlib_module_names,
    DECLARED,
}
_OBSERVERS = "torch.ao."  # they keep statistics of all tokens
_BY_ROW_OR_PLACE = "peft.tuners.lora.model"  # its hooks give each row its own adapter, or start one in mid-row
_FOR_ATTENTION = "ALL_ATTENTION_FUNCTIONS"  # the name by which a stock attention layer finds its function
_NOT_IN_A_FORWARD = {"__init__", "__repr__", "extra_repr", "reset_parameters", "_init_weights", "train"}
# The functions that these call are looked up by name, where users patch them.
_READ_FURTHER = "transformers.models.", "transformers.activations", "torch.nn.modules.linear", "torch.nn.modules.norm"

Code = TypeVar("Code", bound=Callable[..., Any])


def declare(code: Code) -> Code:
    """Promise that a module class, or a hook, treats each token by itself, so that it can run on the fast path.

    It then gets this rank's tokens from all sequences as plain tensors, [1, local tokens, ...], and a few made-up ones
    at the first call. It must not go by their number or order, reduce over them, or use a trainable tensor from outside
    the model. It may call declared modules and transformers' attention interface. The promise covers the code
    in this one class, and neither that of its base classes nor that of its subclasses.

    Args:
        code: A subclass of `torch.nn.Module`, or a function that will be a hook.

    Returns:
        `code`, so that this can be a decorator.

    Raises:
        TypeError: `code` is neither.
    """
    if isinstance(code, type) and issubclass(code, nn.Module):
        members = list(vars(code).values())
    elif inspect.isfunction(code):
        members = [code]
    else:
        raise TypeError(f"ringspan.declare takes a subclass of torch.nn.Module or a function, not {code!r}.")
    for member in members:
        function = inspect.unwrap(getattr(member, "fget", member))  # of a property
        if inspect.isfunction(function) and not _is_declared(function):
            declared_code.add(function.__code__)
    _readings.clear()
    return code


def undeclared_modules(modules: Iterable[nn.Module], attention: str) -> set[nn.Module]:
    """`attention` is the config's implementation. Code can be patched at any time, so each step asks anew."""
    replaced = {_FOR_ATTENTION} if _attention_is_replaced(attention) else set()
    by_class: dict[type, tuple[bool, set[str]]] = {}
    undeclared = set()
    for module in modules:
        cls, own = type(module), vars(module)
        if cls not in by_class:
            if cls not in _readings or not _readings[cls].is_current(cls):
                _readings[cls] = _Reading(cls)
            names = _readings[cls].names
            by_class[cls] = _readings[cls].is_declared and names.isdisjoint(replaced), names
        is_declared, names = by_class[cls]
        for name in names.intersection(own) if is_declared else ():  # an instance's attributes go before its class's
            if isinstance(own[name], Tensor):  # such as a weight from a hypernetwork, which no wrapper may average
                is_declared &= not own[name].requires_grad
            elif callable(own[name]) and not isinstance(own[name], type | nn.Module):
                is_declared &= _is_declared(plain_method(module) if name == "forward" else own[name], module)
        if not is_declared or any(type(x) is Tensor and x.requires_grad for x in module._parameters.values()):
            undeclared.add(module)
    return undeclared


def undeclared_hooks(module: nn.Module) -> list[Any]:
    """Those that run around this module's calls, or around every module's."""
    tables = (
        *(module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks),
        *(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks),
        *(torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks),
    )
    return [hook for table in tables if table for hook in table.values() if is_undeclared_hook(hook)]


def is_undeclared_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # what a wrapper holds
    return not _is_declared(hook) or next(authors(hook)).startswith(_BY_ROW_OR_PLACE)


def _is_declared(function: Any, module: nn.Module | None = None) -> bool:
    from_the_hub = hub_authors(module) if module is not None else ()
    return all(_is_a_library(name) or name.startswith(from_the_hub) for name in authors(function))


def _is_a_library(python_module: str) -> bool:
    is_listed = python_module.partition(".")[0] in _LIBRARIES and python_module != "__main__"
    return is_listed and not python_module.startswith(_OBSERVERS)


def _attention_is_replaced(name: str) -> bool:
    """The ring takes the place of these functions, so they must be ones that it reproduces."""
    functions = [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]
    functions += [nn.functional.scaled_dot_product_attention] * (name == "sdpa")
    return not all(map(_is_declared, functions))


class _Reading:
    """Whether a class's forward, and all functions that this names, are declared. It holds until one is replaced."""

    def __init__(self, cls: Any) -> None:
        self.names = {"forward", "__call__"}  # all that the code uses
        self._on_the_class = {"forward": cls.forward, "__call__": cls.__call__}
        self._elsewhere: list[tuple[Mapping[str, Any], str, Any]] = []  # a namespace, a name in it, and the value
        functions = [*self._on_the_class.values(), *_overrides(cls)]
        for function in functions:  # the list grows as it is read
            written = inspect.unwrap(function)
            if inspect.isfunction(written) and written.__globals__.get("__name__", "").startswith(_READ_FURTHER):
                for name in set(written.__code__.co_names) - self.names:
                    functions += self._look_up(name, cls, written.__globals__)
        self.is_declared = all(map(_is_declared, functions))

    def is_current(self, cls: type) -> bool:
        on_the_class = all(getattr(cls, name, None) is value for name, value in self._on_the_class.items())
        return on_the_class and all(place.get(name) is value for place, name, value in self._elsewhere)

    def _look_up(self, name: str, cls: type, file: Mapping[str, Any]) -> list[Any]:
        """The functions that a name may stand for."""
        self.names.add(name)
        places = [place for place in (file, vars(nn.functional), vars(torch)) if callable(place.get(name))]
        self._elsewhere += [(place, name, place[name]) for place in places]
        if (member := getattr(cls, name, None)) is not None and not inspect.ismethod(member):
            self._on_the_class[name] = member
        found = *(place[name] for place in places), member.fget if isinstance(member, property) else member
        return [each for each in found if inspect.isfunction(each) or isinstance(each, partial)]


_readings: dict[type, _Reading] = {}


def _overrides(cls: type) -> Iterator[Any]:
    """What a subclass has replaced. Its parent module may call any of it, as in a loop over a list of layers."""
    for base in cls.__mro__:
        for name, member in () if _is_a_library(base.__module__) else vars(base).items():
            if inspect.isfunction(member) and name not in _NOT_IN_A_FORWARD and hasattr(super(base, cls), name):
                yield member
