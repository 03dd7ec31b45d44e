"""Whose code a call will run.

ringspan's shortcuts call a module in another way than the model does: on a tile of the tokens, or a second time in
the backward. That is the same only for code which is known to treat each token alone and to keep no state. So a
shortcut needs the libraries' own code, and no hook that could look at, or change, what goes in and out.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from ringspan.nn.gathering import gathers
from ringspan.nn.intercept import plain_method
from ringspan_patches.model.hub_layers import hub_authors, takes_sharded_inputs

TRANSFORMERS, LIGER = "transformers.", "liger_kernel."
DECLARED = "<declared>"  # in place of the author, for code that a user has declared
declared_code: set[CodeType] = set()

# These pass a call on, and change at most its precision or its device.
_WRAPPERS = (
    *("ringspan.", "ringspan_patches.", "accelerate.utils.operations", "accelerate.hooks"),
    *("torch.amp.", "torch._dynamo.", "torch.utils._contextlib", "torch.distributed.algorithms._checkpoint."),
)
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


def authors(function: Any) -> Iterator[str]:
    """The Python modules in which a callable, and each one that it wraps, was written."""
    while function is not None:
        written = function
        while isinstance(written, partial) or inspect.ismethod(written):
            written = written.func if isinstance(written, partial) else written.__func__
        if inspect.isfunction(written):  # `functools.wraps` copies its `__module__`, but not its globals
            yield DECLARED if written.__code__ in declared_code else written.__globals__.get("__name__", "")
        else:
            yield (written if inspect.isbuiltin(written) else type(written)).__module__ or ""
        function = getattr(function, "__wrapped__", None)


def written_by(function: Any, *libraries: str) -> bool:
    return all(name.startswith(libraries + _WRAPPERS) for name in authors(function))


def forward_author(model: nn.Module) -> str | None:
    """TRANSFORMERS or LIGER, if the forward and all the methods that it names are theirs."""
    if not _runs_only(model, (TRANSFORMERS, LIGER, "torch.nn.modules.module")):
        return None
    return LIGER if any(name.startswith(LIGER) for name in authors(plain_method(model))) else TRANSFORMERS


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The attributes that a module's forward mentions."""
    return getattr(getattr(inspect.unwrap(plain_method(module)), "__code__", None), "co_names", ())


def unknown_module(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first one that runs other code than a library's own layers. transformers picks a hub kernel itself."""
    return next((each for each in modules if not _runs_only(each, _LAYER_AUTHORS + hub_authors(each))), None)


def is_plain_torch(modules: Iterable[nn.Module]) -> bool:
    """Whether they run torch's operators alone, and no kernel that would need a sharded tensor's memory."""
    libraries = TRANSFORMERS, "peft.", *_TORCH_AUTHORS
    return all(_runs_only(x, libraries + (hub_authors(x) if takes_sharded_inputs(x) else ())) for x in modules)


def hooked_module(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first one that a hook of the user's, or of an unknown library, would see."""
    for module in modules:
        own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
        if any(is_foreign_hook(hook) for table in (*own, *_global_hooks()) for hook in table.values()):
            return module
    return None


def is_foreign_hook(hook: Any) -> bool:
    return not gathers(hook) and not all(name.startswith(_HOOK_AUTHORS + _WRAPPERS) for name in authors(hook))


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )


def _runs_only(module: nn.Module, libraries: tuple[str, ...]) -> bool:
    """A subclass may leave the forward alone, and yet replace something that the forward calls."""
    code = [plain_method(module), type(module).__call__]
    for name in names_in_forward(module):
        found = vars(module).get(name, getattr(type(module), name, None))
        found = found.fget if isinstance(found, property) else found
        if inspect.isfunction(found) or inspect.ismethod(found) or isinstance(found, partial):
            code.append(found)
    return all(written_by(function, *libraries) for function in code)
