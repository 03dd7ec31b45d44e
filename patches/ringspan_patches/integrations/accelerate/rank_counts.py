"""`num_processes` as a script reads it while it sets up: an int that remembers what it would be without cp.

A prepared scheduler advances once per replica, so scripts multiply their steps by `num_processes`, which counts
ranks. Whether a script has done that shows only in where the number goes:

    accelerator.num_processes          8, without cp 2
      x 100 warm-up steps            800, without cp 200   -> a scheduler, which takes 200 (schedules.py)
      x 4 rows                        32, without cp 8     -> a log line, which prints 32

The first backward ends the set-up. From then on, every count and every result is a plain int.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, SupportsIndex
from weakref import WeakValueDictionary

import torch

from ringspan_patches.integrations.patching import Function

Operation = Callable[[Any, Any], Any]

_LIBRARIES = "accelerate", "deepspeed", "ringspan_patches", "transformers", "trl"
_GETTERS = "num_processes", "patched"  # the frames between a script and accelerate's state
_DIVISIONS = operator.floordiv, operator.truediv


@dataclass
class SetUp:
    """What the script has done with `num_processes`, beyond what the results themselves remember."""

    cp: int
    is_over: bool = False
    has_divided_by_a_count: bool = False
    lost: list[float] = field(default_factory=list)  # products that became plain: floats, and results of `int`
    corrected: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)  # schedulers, by their IDs


_set_up = SetUp(cp=1, is_over=True)


def set_up() -> SetUp:
    return _set_up


def _following(operation: Operation) -> tuple[Function, Function]:
    """An operator's method, and its reflected one."""
    return (lambda self, other: _apply(operation, self, other), lambda self, other: _apply(operation, other, self))


class RankCount(int):
    """`num_processes`, or a whole number that was worked out from it."""

    without_cp: int
    is_product: bool  # it is no longer the bare number of ranks
    may_allow_for_cp: bool  # it was divided by a multiple of cp, as a script that knows of the ring would do

    def __new__(cls, value: int, without_cp: int, is_product: bool, may_allow_for_cp: bool) -> "RankCount":
        count = super().__new__(cls, value)
        count.without_cp, count.is_product, count.may_allow_for_cp = without_cp, is_product, may_allow_for_cp
        return count

    __add__, __radd__ = _following(operator.add)
    __sub__, __rsub__ = _following(operator.sub)
    __mul__, __rmul__ = _following(operator.mul)
    __floordiv__, __rfloordiv__ = _following(operator.floordiv)
    __truediv__, __rtruediv__ = _following(operator.truediv)

    def __ceil__(self) -> int:
        return self

    __floor__ = __trunc__ = __ceil__

    def __round__(self, digits: SupportsIndex | None = None) -> int:
        return self if digits is None else round(int(self), digits)

    def __int__(self) -> int:
        if self.is_product and not self.may_allow_for_cp and not _set_up.is_over:
            _set_up.lost.append(self.real)
        return self.real  # a plain int

    def __deepcopy__(self, copies: object) -> "RankCount":
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self.real,)  # so that a checkpoint holds nothing of ringspan


def _apply(operation: Operation, left: Any, right: Any) -> Any:
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        return NotImplemented
    value = operation(left.real, right.real)
    if _set_up.is_over:
        return value
    if operation in _DIVISIONS and isinstance(right, RankCount):
        _set_up.has_divided_by_a_count |= not right.may_allow_for_cp
        return value
    counts = [each for each in (left, right) if isinstance(each, RankCount)]
    divides_by_cp = operation in _DIVISIONS and right % _set_up.cp == 0
    may_allow_for_cp = divides_by_cp or any(count.may_allow_for_cp for count in counts)
    if isinstance(value, float):  # such as a learning rate, which must reach the optimizer's state as a plain one
        _set_up.lost += [] if may_allow_for_cp else [value]
        return value
    without_cp = operation(*(getattr(each, "without_cp", each) for each in (left, right)))
    return RankCount(value, without_cp, True, may_allow_for_cp)


class _NumProcesses:
    """Stands before the plain value in accelerate's states. Libraries get that, since patches see to their counts."""

    def __get__(self, state: Any, owner: type) -> Any:
        if state is None or "num_processes" not in vars(state):
            raise AttributeError("num_processes")
        ranks = vars(state)["num_processes"]
        return ranks if _is_library(sys._getframe(1)) else RankCount(ranks, ranks // _set_up.cp, False, False)

    def __set__(self, state: Any, ranks: int) -> None:
        vars(state)["num_processes"] = ranks


def _is_library(reader: FrameType) -> bool:
    while reader.f_code.co_name in _GETTERS and reader.f_back:
        reader = reader.f_back
    return reader.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def begin_set_up(cp: int) -> None:
    import yaml
    from accelerate.state import AcceleratorState, PartialState

    global _set_up
    _set_up = SetUp(cp)
    AcceleratorState.num_processes = PartialState.num_processes = _NumProcesses()
    # A script may store a count among its settings. These two look at a value's exact type.
    torch.serialization.add_safe_globals([int])
    for dumper in yaml.Dumper, yaml.SafeDumper:
        dumper.add_representer(RankCount, dumper.represent_int)


def store_a_plain_int(plain: Function, node: Any, value: Any) -> Any:
    return plain(node, int(value) if isinstance(value, RankCount) else value)


def end_set_up() -> None:
    if not _set_up.is_over:
        from accelerate.state import AcceleratorState, PartialState

        _set_up.is_over = True
        del AcceleratorState.num_processes, PartialState.num_processes


def end_at_the_first_backward(plain: Function, *args: Any, **kwargs: Any) -> Any:
    end_set_up()
    return plain(*args, **kwargs)
