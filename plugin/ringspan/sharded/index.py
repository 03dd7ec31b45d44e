"""Reading an index such as `[:, 1:, None]` or `[mask]`, to tell which axis each of its entries acts on."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor

EVERYTHING = slice(None)


class IndexEntry(NamedTuple):
    axis: int  # NEW_AXIS for a None
    value: int | slice | Tensor | None  # a tensor is int64, and on the host


NEW_AXIS = -1


def read_index(index: Any, shape: Sequence[int]) -> list[IndexEntry]:
    """Normalise an index to one entry per axis. An invalid one falls back to a gather, so all ranks raise."""
    given = [_as_torch_reads_it(each) for each in (index if isinstance(index, tuple) else (index,))]
    dots, unnamed = sum(each is ... for each in given), len(shape) - sum(map(_axes_named_by, given))
    if unnamed < 0 or dots > 1:
        raise NotLocal
    entries, axis = [], 0
    for each in given if dots else [*given, ...]:
        if each is None:
            entries.append(IndexEntry(NEW_AXIS, None))
            continue
        for value in [EVERYTHING] * unnamed if each is ... else _one_for_each_axis(each, shape[axis:]):
            entries.append(IndexEntry(axis, value))
            axis += 1
    return entries


def _as_torch_reads_it(value: Any) -> Any:
    if isinstance(value, ShardedTensor) and value.form.is_cheap_to_gather:
        return value.full_tensor()
    if hasattr(value, "__array_interface__"):  # from NumPy
        return torch.tensor(value, device="cpu")
    if isinstance(value, list | range) and len(value) and all(isinstance(each, int) for each in value):
        return torch.tensor(value, device="cpu")
    if isinstance(value, ShardedTensor | bool) or not isinstance(value, Tensor | int | slice | EllipsisType | None):
        raise NotLocal
    return value


def _axes_named_by(value: Any) -> int:
    if value is None or value is ...:
        return 0
    return value.ndim if _is_mask(value) else 1


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bool, torch.uint8)


def _one_for_each_axis(value: Any, sizes: Sequence[int]) -> list[Any]:
    if not isinstance(value, Tensor):
        return [value]
    value = value.cpu()
    if _is_mask(value):
        if not value.ndim or value.shape != sizes[: value.ndim]:
            raise NotLocal
        return list(value.nonzero().T)
    if value.is_floating_point() or ((value < -sizes[0]) | (value >= sizes[0])).any():
        raise NotLocal
    return [value.long() if value.ndim else int(value)]
