"""Public names that are imported on first use, so that importing a package does not import torch (PEP 562)."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, origins: Mapping[str, str], submodules: Collection[str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for `package`.

    Args:
        origins: The module that defines each public name.
        submodules: Submodules that work as attributes without an import of their own.
    """
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name in submodules:
            return import_module(f"{package}.{name}")
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(origins[name]), name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *origins, *submodules}), sorted(origins)
