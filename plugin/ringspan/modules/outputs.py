"""Replacing the sharded tensors in a forward's result, whatever containers it comes in."""

import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from ringspan.sharded import ShardedTensor


def map_sharded(function: Callable[[ShardedTensor], Tensor], value: Any) -> Any:
    """Lists, mappings and dataclasses are edited in place. Any other object, such as a K/V cache, stays as it is."""
    if isinstance(value, ShardedTensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_sharded(function, each) for each in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        for key, old in list(enumerate(value) if isinstance(value, list) else value.items()):
            if (new := map_sharded(function, old)) is not old:
                value[key] = new
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            if (new := map_sharded(function, old := getattr(value, field.name, None))) is not old:
                object.__setattr__(value, field.name, new)  # it may be frozen
    return value


def sharded_in(value: Any) -> list[ShardedTensor]:
    """Each one once, in order."""
    found: dict[int, ShardedTensor] = {}
    map_sharded(lambda x: found.setdefault(id(x), x), value)
    return list(found.values())
