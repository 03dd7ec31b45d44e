"""Reading the arguments of a call. These run for every operation, so they avoid torch's slower pytrees."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ringspan.sharded.form import FEW_NUMBERS, Form
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, part_of, unwrap


def tensors_in(*values: Any) -> list[Tensor]:
    """Also those inside tuples, lists and dicts."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)) and value:
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    container = type(value)
    if container is dict:
        return {key: map_tensors(function, each, kind) for key, each in value.items()} if value else value
    if container is tuple or container is list or container.__module__ == "torch.return_types":
        return container([map_tensors(function, each, kind) for each in value])
    return value


def lead_of(*values: Any) -> ShardedTensor:
    """The operand whose tokens the others follow."""
    sharded = [x for x in tensors_in(*values) if isinstance(x, ShardedTensor)]
    return sharded[0] if len(sharded) == 1 else max(sharded, key=claim_to_lead)


def claim_to_lead(x: ShardedTensor) -> tuple[int, ...]:
    """The sort key of `lead_of`. The model's current layout beats an earlier forward's, or a shifted one."""
    form = x.form
    return form.tokens, form.numbers_per_token > FEW_NUMBERS, form.spread.ring.serial, not form.spread.is_derived


def on_parts(form: Form, values: Any) -> Any:
    """The same nest, with this rank's part of each tensor. A scalar stays one, for the sake of type promotion."""

    def local(x: Tensor) -> Tensor:
        if x.ndim:
            return part_of(x, form)
        return form.spread.ring.use(x.full_tensor() if isinstance(x, ShardedTensor) else x)

    return map_tensors(local, values)


def axes_of(dim: Any, ndim: int) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim
    if (
        not isinstance(axes, Sequence)
        or not axes
        or not all(type(axis) is int and -ndim <= axis < ndim for axis in axes)
    ):
        raise NotLocal
    return [axis % ndim for axis in axes]


def require_within(index: Tensor, lowest: int, stop: int) -> None:
    """Fall back to a gather if an index is out of bounds on any rank, so that all ranks raise."""
    part = unwrap(index) if isinstance(index, ShardedTensor) else index
    outside = ((part < lowest) | (part >= stop)).sum()
    if index.form.spread.ring.sum(outside) if isinstance(index, ShardedTensor) else outside:
        raise NotLocal
