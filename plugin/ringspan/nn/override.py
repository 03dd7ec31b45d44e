"""Standing in for a module's methods without touching its class, its parameter names or other models."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Override:
    """Replaces one method of one module; subclasses define `__call__`.

    It is an object and not a closure, so that a deep copy of the model calls the copy's own weights.
    """

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module: Any = module
        self.plain = getattr(module, method)
        self.__name__, self.__signature__ = method, inspect.signature(self.plain)  # trainers read these
        setattr(module, method, self)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.__signature__.bind_partial(*args).arguments | kwargs


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another value for an attribute, for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
