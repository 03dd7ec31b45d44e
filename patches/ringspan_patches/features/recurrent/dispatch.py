"""Whether the code that a call will reach keeps documents apart.

Each kernel in transformers' modelling files is a switch, which takes the first of these that it can:

    a layer from the hub      if the model was loaded with use_kernels=True
    a package's function      if it is installed and runs on this device; keywords that it does not name are dropped
    plain torch               which ignores cu_seqlens and seq_idx, or in newer versions raises

The switch's signature takes any keyword, so it proves nothing. This module follows the switch for one call, by the
variables that it closes over. Wherever it meets something that it does not know, the answer is no.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

# Their layers hand the boundaries on to copies of flash-linear-attention and mamba_ssm.
_HUB_REPOSITORIES = "kernels-community/fla", "kernels-community/mamba-ssm"
_LAYERS_OWN_KERNELS = "_ACTIVE_KERNEL_FUNCS"  # a variable of the `kernels` package


def honours(kernel: Callable[..., Any], keyword: str, device: torch.device, keywords: Mapping[str, Any]) -> bool:
    """Whether `kernel`, called now with `keywords` and tensors on `device`, runs code that reads `keyword`."""
    if not isinstance(kernel, nn.Module):
        return _package_honours(kernel, keyword, device, keywords)

    # The `kernels` package has wrapped the switch in a module, so that it can put a hub layer's forward in its place.
    if not _written_in(type(kernel).forward, "kernels."):
        return False
    wrapper = inspect.getclosurevars(type(kernel).forward)
    if wrapper.globals.keys() - {_LAYERS_OWN_KERNELS}:
        return False
    if wrapper.globals and not _is_replaced(kernel):  # newer versions run the current layer's own copy
        own_kernels = wrapper.globals[_LAYERS_OWN_KERNELS].get() or {}
        kernel, *_ = own_kernels.get(id(kernel), [kernel])
    if _is_replaced(kernel):
        return _hub_layer_honours(kernel, keyword)
    return _package_honours(wrapper.nonlocals.get("func"), keyword, device, keywords)


def _is_replaced(kernel: Any) -> bool:
    return getattr(kernel.forward, "__func__", None) is not type(kernel).forward


def _hub_layer_honours(kernel: Any, keyword: str) -> bool:
    """A hub layer must have the switch's signature, so it takes the keyword out of its **kwargs by name."""
    repository = getattr(vars(kernel).get("_kernel_repo"), "_repo_id", None)
    if repository not in _HUB_REPOSITORIES or not inspect.ismethod(kernel.forward):
        return False
    return keyword in kernel.forward.__code__.co_consts


def _package_honours(switch: Any, keyword: str, device: torch.device, keywords: Mapping[str, Any]) -> bool:
    if not _written_in(switch, "transformers.integrations.hub_kernels") or torch.compiler.is_exporting():
        return False
    facts = inspect.getclosurevars(switch).nonlocals
    devices = facts.get("supported_devices")  # older versions have neither this nor `unsupported_kwargs`
    return (
        facts.get("is_new_implementation", False)  # the package is installed
        and (devices is None or device.type in devices)
        and all(keywords.get(name, default) == default for name, default in facts.get("unsupported_kwargs", ()))
        and keyword in facts.get("applicable_params", ())
    )


def _written_in(function: Any, module: str) -> bool:
    """By its globals, because `functools.wraps` gives a wrapper the `__module__` of what it wraps."""
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith(module)
