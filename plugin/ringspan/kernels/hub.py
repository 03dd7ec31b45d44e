"""Builds on the Hugging Face hub, which the `kernels` package downloads and loads.

A build is remote code. Looking for one that the process has loaded runs none, and does not even import `kernels`.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch


def loaded_builds() -> dict[str, ModuleType]:
    """The loaded hub kernels by their own names, so that one from a mirror or a local folder counts too."""
    # The list is missing from old versions, and from a module of the user's own that is also named "kernels".
    list_loaded = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)
    return {each.metadata.name.python_name: each.module for each in list_loaded() if hasattr(each, "metadata")}


def fetch_build(repository: str, version: int) -> ModuleType:
    """Download and load a hub kernel. That is remote code, so call this only for one that the user has named."""
    return import_module("kernels").get_kernel(repository, version=version)


def op_of(build: ModuleType, name: str, neutral: Mapping[str, Any]) -> Callable[..., Any]:
    """One of a build's ops, with a default for each argument that is optional or has a value in `neutral`."""
    op = getattr(build._ops.ops, name)  # their namespace in torch.ops ends in a hash, which only the build knows
    defaults = {}
    for argument in op.default._schema.arguments:
        may_be_left_out = argument.name in neutral or isinstance(argument.type, torch.OptionalType)
        if may_be_left_out and not argument.has_default_value():
            defaults[argument.name] = neutral.get(argument.name)
    return partial(op, **defaults)
