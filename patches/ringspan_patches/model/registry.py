"""The registry of declared code: the only code that ever sees a bare shard, [1, local tokens, ...].

Declared are the layers and hooks of the libraries below, and whatever a user has passed to `declare`.
A subclass that overrides code is not declared, and neither is a library's class whose functions have been patched.

Some shortcuts need more, because they call a module on a tile of the tokens, or a second time in the backward. The
functions at the end of this file say whether a module allows that.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ringspan.nn.gathering import gathers
from ringspan.nn.intercept import plain_method
from ringspan_patches.model.hub_layers import hub_authors, takes_sharded_inputs
from ringspan_patches.model.provenance import DECLARED, LIGER, TRANSFORMERS, authors, declared_code, written_by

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
# torch's convolutions and batch norms are left out, because they mix tokens.
_TORCH_LAYERS = ("linear", "activation", "normalization", "dropout", "sparse", "container", "module")
_TORCH_AUTHORS = *(f"torch.nn.modules.{name}" for name in _TORCH_LAYERS), "torch.nn.functional", "torch._C._nn"
_LAYER_AUTHORS = (
    TRANSFORMERS,
    LIGER,
    DECLARED,
    "peft.",
    "bitsandbytes.nn.",
    "deepspeed.module_inject.",
    "kernels.",
    *_TORCH_AUTHORS,
)
# Their hooks split weights, record outputs for `output_hidden_states`, or measure.
_HOOK_AUTHORS = (
    *("ringspan.", "ringspan_patches.", "transformers.utils.output_capturing", "transformers.distributed."),
    *("torch.distributed.", "torch.utils.module_tracker"),
)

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
        _count_as(DECLARED, vars(code).values())
    elif inspect.isfunction(code):
        _count_as(DECLARED, [code])
    else:
        raise TypeError(f"ringspan.declare takes a subclass of torch.nn.Module or a function, not {code!r}.")
    return code


def declare_as_stock(cls: type[nn.Module]) -> None:
    """For a family's class, which is trusted like transformers' own."""
    _count_as(TRANSFORMERS, vars(cls).values())


def _count_as(author: str, members: Iterable[Any]) -> None:
    for member in members:
        function = inspect.unwrap(getattr(member, "fget", member))  # of a property
        if inspect.isfunction(function) and not _is_declared(function):
            declared_code[function.__code__] = author
    _readings.clear()


def undeclared_modules(modules: Iterable[nn.Module], attention: str) -> set[nn.Module]:
    """`attention` is the config's implementation. Code can be patched at any time, so each step asks anew."""
    replaced = {_FOR_ATTENTION} if _attention_is_replaced(attention) else set()
    by_class = cache(_reading_of)
    undeclared = set()
    for module in modules:
        reading, own = by_class(type(module)), vars(module)  # type: ignore[arg-type]
        # Such as a weight from a hypernetwork, which no wrapper may average.
        tensors: list[Any] = [x for name in reading.names.intersection(own) if isinstance(x := own[name], Tensor)]
        tensors += [x for x in module._parameters.values() if type(x) is Tensor]
        has_outside_weight = any(x.requires_grad for x in tensors)
        is_replaced = reading.has_undeclared_overrides or not reading.names.isdisjoint(replaced)
        if has_outside_weight or is_replaced or not reading.covers(module):
            undeclared.add(module)
    return undeclared


def undeclared_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in _hooks_around(module) if is_undeclared_hook(hook)]


def _hooks_around(module: nn.Module) -> list[Any]:
    """Its own, and those that run around every module."""
    tables = (
        *(module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks),
        *(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks),
        *(torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks),
    )
    return [hook for table in tables if table for hook in table.values()]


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
        functions = list(self._on_the_class.values())
        for function in functions:  # the list grows as it is read
            written = inspect.unwrap(function)
            if inspect.isfunction(written) and written.__globals__.get("__name__", "").startswith(_READ_FURTHER):
                for name in set(written.__code__.co_names) - self.names:
                    functions += self._look_up(name, cls, written.__globals__)
        self.is_declared = all(map(_is_declared, functions))
        self.has_undeclared_overrides = not all(map(_is_declared, _overrides(cls)))

    def covers(self, module: nn.Module) -> bool:
        """Whether an instance runs only declared code. Its attributes go before its class's."""
        own = vars(module)
        names = (name for name in self.names.intersection(own) if callable(own[name]))
        code = (plain_method(module) if name == "forward" else own[name] for name in names)
        return self.is_declared and all(_is_declared(x, module) for x in code if not isinstance(x, type | nn.Module))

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


def _reading_of(cls: type) -> _Reading:
    if cls not in _readings or not _readings[cls].is_current(cls):
        _readings[cls] = _Reading(cls)
    return _readings[cls]


def _overrides(cls: type) -> Iterator[Any]:
    """What a subclass has replaced. Its parent module may call any of it, as in a loop over a list of layers."""
    for base in cls.__mro__:
        for name, member in () if _is_a_library(base.__module__) else vars(base).items():
            if inspect.isfunction(member) and name not in _NOT_IN_A_FORWARD and hasattr(super(base, cls), name):
                yield member


def forward_author(model: nn.Module) -> str | None:
    """TRANSFORMERS or LIGER, if the forward is theirs and all that it calls is declared."""
    if not _runs_only(model, TRANSFORMERS, LIGER, "torch.nn.modules.module"):
        return None
    return LIGER if any(name.startswith(LIGER) for name in authors(plain_method(model))) else TRANSFORMERS


def is_stock(module: nn.Module, *methods: str) -> bool:
    """Whether its forward, and these other methods, are transformers' own. A declared subclass may replace them."""
    return all(written_by(plain_method(module, name), TRANSFORMERS) for name in ("forward", *methods))


def unknown_module(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first one that is not a declared per-token layer. transformers picks a hub kernel itself."""
    return next((each for each in modules if not _runs_only(each, *_LAYER_AUTHORS, *hub_authors(each))), None)


def is_plain_torch(modules: Iterable[nn.Module]) -> bool:
    """Whether they run torch's operators alone, and no kernel that would need a sharded tensor's memory."""
    libraries = TRANSFORMERS, "peft.", *_TORCH_AUTHORS
    return all(_runs_only(x, *libraries, *(hub_authors(x) if takes_sharded_inputs(x) else ())) for x in modules)


def hooked_module(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first one with a hook that could look at, or change, what goes in and out."""
    return next((each for each in modules if any(map(is_foreign_hook, _hooks_around(each)))), None)


def is_foreign_hook(hook: Any) -> bool:
    return not gathers(hook) and not written_by(hook, *_HOOK_AUTHORS)


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The attributes that a module's forward mentions."""
    return getattr(getattr(inspect.unwrap(plain_method(module)), "__code__", None), "co_names", ())


def _runs_only(module: nn.Module, *libraries: str) -> bool:
    entries = plain_method(module), type(module).__call__
    return all(written_by(each, *libraries) for each in entries) and _reading_of(type(module)).covers(module)
