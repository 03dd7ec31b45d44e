"""Interval arithmetic on a `mask_mod`: whether it is true, or false, on all of a region.

Whatever depends on the query alone, on the key alone or on their distance alone is a vector along that axis. Those
are computed exactly, whichever operations they take. Only what joins two axes needs a rule for intervals:

    (doc[q] == doc[kv]) & (q - kv < 4096)
     |____|    |_____|    |_____________|      exact, along the queries, the keys and the diagonals
    |___________________________________|      bounded, from each vector's least and greatest value in the region

An operation without a rule may give anything that its dtype holds. That is always true, and only decides less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.traced import Captured, Step, TracedMod, Value, broadcasting, lookup

QUERIES, KEYS, DIAGONALS = range(3)  # a diagonal is a key's index minus a query's
_EXACT = 2.0**52  # bounds are in float64
_FEW_CHANGES = 64
Interval = tuple[Tensor, Tensor]  # the least and the greatest value in each region


@dataclass(frozen=True, eq=False)
class _Vector:
    axis: int | None  # None if it is the same for all pairs
    values: Tensor  # [heads or 1, places on the axis or 1, ...]

    @cached_property
    def offset(self) -> Tensor | None:
        """[heads or 1, 1], if the values are their index plus this."""
        is_index = self.values.dtype == torch.int64 and self.values.ndim == 2 and self.values.shape[1] > 1
        return self.values[:, :1] if is_index and bool((self.values.diff() == 1).all()) else None


class Bounds:
    """For one sequence of the batch, and all heads at once. The mod's tensors are on the host."""

    def __init__(self, mod: TracedMod, sequence: int, heads: int, queries: int, keys: int, block: int) -> None:
        self._mod, self._block = mod, block
        self._spans = (0, queries), (0, keys), (1 - queries, keys)
        self._values: list[_Vector | Step] = [
            _Vector(None, torch.full((1, 1), sequence, device="cpu")),
            _Vector(None, torch.arange(heads, device="cpu")[:, None]),
            *(_Vector(axis, self._places(axis)[None]) for axis in (QUERIES, KEYS)),
        ]
        for step in mod.steps:
            self._values.append(self._exactly(step) or step)
        self.has_every_rule = True
        self._vectors: list[_Vector] = []  # those that the rules read
        self._collect(mod.result, set())
        self.changes = [self._changes(axis) for axis in range(3)]
        self.edges = [torch.cat([self._grid(axis), self.changes[axis]]).unique() for axis in range(3)]
        self._extremes = {vector: self._extremes_of(vector) for vector in self._vectors}

    def within(self, regions: Tensor) -> Interval:
        """Bounds of the mod, 0 or 1, in regions [regions, 6] that `regions.cropped` has made tight."""
        firsts, lasts = regions.T[0::2], regions.T[1::2] - regions.new_tensor([[1], [1], [0]])
        cells = [
            [torch.searchsorted(edges, place.contiguous(), right=True) - 1 for place in ends]
            for edges, *ends in zip(self.edges, firsts, lasts, strict=True)
        ]
        known: dict[int, Interval] = {}

        def bound(x: Any) -> Interval:
            if not isinstance(x, Value):
                number = self._mod.tensors[x.number] if isinstance(x, Captured) else torch.tensor(x, device="cpu")
                return _widened(number.double(), number.double())
            if x.number not in known:
                value = self._values[x.number]
                if isinstance(value, Step):
                    known[x.number] = self._by_rule(value, bound)
                else:
                    known[x.number] = self._extremes[value].between(*cells[value.axis or 0])
            return known[x.number]

        least, greatest = bound(self._mod.result)
        return least.expand(len(regions)), greatest.expand(len(regions))

    def _places(self, axis: int) -> Tensor:
        return torch.arange(*self._spans[axis], device="cpu")

    def _grid(self, axis: int) -> Tensor:
        start, stop = self._spans[axis]
        return pad(torch.arange(start, stop, self._block, device="cpu"), (0, 1), value=stop)

    def _exactly(self, step: Step) -> _Vector | None:
        """The step's result, if that lies along one axis."""
        operands = {x: self._values[x.number] for x in step.operands() if isinstance(x, Value)}
        vectors = {x: value for x, value in operands.items() if isinstance(value, _Vector)}
        if len(vectors) < len(operands) or step.dtype is None:
            return None
        axes = {vector.axis for vector in vectors.values()} - {None}
        if len(axes) > 1:
            if axes != {QUERIES, KEYS} or _name(step) not in _OF_THE_DISTANCE or step.kwargs:
                return None
            offsets = {x: vector.offset for x, vector in vectors.items() if vector.offset is not None}
            if len(offsets) != 2:
                return None
            # Moving the query and the key together changes nothing, so let the query be number 0.
            axes, distances = {DIAGONALS}, self._places(DIAGONALS)
            vectors = {
                x: _Vector(DIAGONALS, offset + distances if vectors[x].axis == KEYS else offset)
                for x, offset in offsets.items()
            }

        def at_one_place(*scalars: Tensor) -> Tensor:
            known = dict(zip(vectors, scalars, strict=True))

            def read(x: Any) -> Any:
                if isinstance(x, Value | Captured):
                    return known[x] if isinstance(x, Value) else self._mod.tensors[x.number]
                return torch.device("cpu") if isinstance(x, torch.device) else x

            return step.run(read, lookup)

        values = broadcasting(at_one_place, [vector.values for vector in vectors.values()], axes=2)
        return _Vector(axes.pop() if values.shape[1] > 1 else None, values)

    def _is_integer(self, x: Any) -> bool:
        """Whether it is one whole number for each pair. Floats round, so they get no rules."""
        if not isinstance(x, Value | Captured):
            return isinstance(x, int)
        value = self._values[x.number] if isinstance(x, Value) else self._mod.tensors[x.number]
        if isinstance(value, Step):
            return value.dtype is not None and not value.dtype.is_floating_point
        tensor, axes = (value.values, 2) if isinstance(value, _Vector) else (value, 0)
        return tensor.ndim == axes and not tensor.is_floating_point()

    def _rule(self, step: Step) -> Callable[..., Interval] | None:
        name = _name(step)
        rule = (_LOGIC if step.dtype == torch.bool else _ARITHMETIC).get(name)
        fits = rule and not step.kwargs and len(step.args) == rule.__code__.co_argcount
        if name == "where" and step.function is None:  # as a method, it has the condition second
            return None
        return rule if fits and all(map(self._is_integer, step.args)) else None

    def _collect(self, x: Any, seen: set[int]) -> None:
        if not isinstance(x, Value) or x.number in seen:
            return
        seen.add(x.number)
        value = self._values[x.number]
        if isinstance(value, _Vector):
            self._vectors.append(value)
        elif self._rule(value):
            for operand in value.args:
                self._collect(operand, seen)
        else:
            self.has_every_rule = False

    def _by_rule(self, step: Step, bound: Callable[[Any], Interval]) -> Interval:
        assert step.dtype is not None
        limits = (0, 1) if step.dtype == torch.bool else (torch.iinfo(step.dtype).min, torch.iinfo(step.dtype).max)
        lowest, highest = torch.tensor(limits, dtype=torch.float64, device="cpu")
        if (rule := self._rule(step)) is None:
            return _widened(lowest, highest)
        least, greatest = (x.double() for x in rule(*map(bound, step.args)))
        fits = (least >= lowest) & (greatest <= highest)  # and has not wrapped round
        return _widened(least.where(fits, lowest), greatest.where(fits, highest))

    def _changes(self, axis: int) -> Tensor:
        """Where the vectors that seldom change do so, as at the first token of a document."""
        start, stop = self._spans[axis]
        found = [torch.empty(0, dtype=torch.int64, device="cpu")]
        for values in (vector.values for vector in self._vectors if vector.axis == axis):
            differs = (values[:, 1:] != values[:, :-1]).any(0)
            if int(differs.count_nonzero()) <= min((stop - start) // 4, _FEW_CHANGES + (stop - start) // self._block):
                found.append(differs.nonzero()[:, 0] + start + 1)
        return torch.cat(found).unique()

    def _extremes_of(self, vector: _Vector) -> "_Extremes":
        values, edges = vector.values.double(), self.edges[vector.axis or 0]
        over_heads = (values[0], values[0]) if len(values) == 1 else values.aminmax(dim=0)
        if vector.axis is None:
            return _Extremes(*(x.expand(len(edges) - 1) for x in over_heads))
        sides = zip(over_heads, ("min", "max"), strict=True)
        return _Extremes(*(torch.segment_reduce(x, side, lengths=edges.diff()) for x, side in sides))


class _Extremes:
    """The least and greatest value in any range of cells. Row n of the table has those of 2**n cells from each on."""

    def __init__(self, least: Tensor, greatest: Tensor) -> None:
        least, greatest = _widened(least, greatest)
        rows = [torch.stack([least, -greatest])]
        while 2 ** len(rows) <= len(least):
            rows.append(rows[-1].minimum(rows[-1].roll(-(2 ** (len(rows) - 1)), dims=1)))
        self._table = torch.stack(rows, dim=1)

    def between(self, first: Tensor, last: Tensor) -> Interval:
        row = (last - first + 1).double().frexp().exponent.long() - 1
        both = self._table[:, row, first].minimum(self._table[:, row, last + 1 - (1 << row)])
        return both[0], -both[1]


def _widened(least: Tensor, greatest: Tensor) -> Interval:
    is_exact = (least > -_EXACT) & (greatest < _EXACT)
    return least.where(is_exact, -math.inf), greatest.where(is_exact, math.inf)


def _name(step: Step) -> str:
    return step.name.strip("_").removeprefix("logical_").removeprefix("bitwise_")


def _corners(function: Callable[[Tensor, Tensor], Tensor], a: Interval, b: Interval) -> Interval:
    results = torch.stack(torch.broadcast_tensors(*(function(x, y) for x in a for y in b)))
    return results.amin(0), results.amax(0)


def _floor_divide(a: Interval, b: Interval) -> Interval:
    least, greatest = _corners(torch.floor_divide, a, b)
    return least.where(b[0] > 0, -math.inf), greatest.where(b[0] > 0, math.inf)


def _remainder(a: Interval, b: Interval) -> Interval:
    in_one_period = (b[0] == b[1]) & (a[0] // b[0] == a[1] // b[0])
    least, greatest = (a[0] % b[0]).where(in_one_period, 0), (a[1] % b[0]).where(in_one_period, b[1] - 1)
    return least.where(b[0] > 0, -math.inf), greatest.where(b[0] > 0, math.inf)


def _truth(a: Interval) -> Interval:
    """Whether it is surely not zero, and whether it may be."""
    return (a[0] > 0) | (a[1] < 0), (a[0] != 0) | (a[1] != 0)


def _not(a: Interval) -> Interval:
    surely, maybe = _truth(a)
    return ~maybe, ~surely


def _equal(a: Interval, b: Interval) -> Interval:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    surely, maybe = _truth(condition)
    least, greatest = a[0].minimum(b[0]).where(maybe, b[0]), a[1].maximum(b[1]).where(maybe, b[1])
    return a[0].where(surely, least), a[1].where(surely, greatest)


_OF_THE_DISTANCE = {"sub", "rsub", "eq", "ne", "lt", "le", "gt", "ge"}
_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "rsub": lambda a, b: (b[0] - a[1], b[1] - a[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (a[0].maximum(-a[1]).clamp(min=0), a[1].maximum(-a[0])),
    "mul": lambda a, b: _corners(torch.mul, a, b),
    "floordiv": _floor_divide,
    "floor_divide": _floor_divide,
    "mod": _remainder,
    "remainder": _remainder,
    "minimum": lambda a, b: (a[0].minimum(b[0]), a[1].minimum(b[1])),
    "maximum": lambda a, b: (a[0].maximum(b[0]), a[1].maximum(b[1])),
    "where": _where,
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    "lt": lambda a, b: (a[1] < b[0], a[0] < b[1]),
    "le": lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    "gt": lambda a, b: (a[0] > b[1], a[1] > b[0]),
    "ge": lambda a, b: (a[0] >= b[1], a[1] >= b[0]),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "and": lambda a, b: (_truth(a)[0] & _truth(b)[0], _truth(a)[1] & _truth(b)[1]),
    "or": lambda a, b: (_truth(a)[0] | _truth(b)[0], _truth(a)[1] | _truth(b)[1]),
    "not": _not,
    "invert": _not,
    "bool": _truth,
    "where": _where,
}
