"""A check, and the results that it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ringspan.cli.check.job import CheckJob

Status = Literal["ok", "failed", "skipped", "measured"]  # "measured": a figure that has no bound to meet
Figures = dict[str, float | str | None]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    text: str  # for people
    figures: Figures = field(default_factory=dict)  # for programs

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        return f"{status:9}{self.name}: {self.text}"


@dataclass(frozen=True)
class Check:
    """A test that every rank runs. `run` must be picklable. A result that fails on any rank has failed."""

    name: str
    run: Callable[[str, CheckJob], Iterator[Result]]  # it is given the check's name
    needs: tuple[str, ...] = ()  # packages, by the names that import them
    is_peer: bool = False  # it runs another library for comparison, whose failure is not ringspan's


def verdict(is_good: bool) -> Status:
    return "ok" if is_good else "failed"
