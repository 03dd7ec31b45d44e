"""How far the device's reports have been from the model."""

from math import log2
from typing import NamedTuple

_USUAL_ERROR = 1.15  # the most by which the model falls short with checkpointing and tiles, where refusals are decided


class _Report(NamedTuple):
    modelled: float
    actual: float
    is_exact: bool  # or else an upper bound


class Correction:
    """For one term of the model. It keeps the worst report of each size, and goes by the nearest."""

    def __init__(self, caution: float) -> None:
        """Until the first report, the term counts `caution` times."""
        self._caution = caution
        self._reports: dict[int, _Report] = {}  # by the power of two of the modelled bytes

    def at_most(self, modelled: float) -> float:
        """An error may be fixed or proportional, and this takes the worse of the two."""
        if not (modelled and self._reports):
            return self._caution * modelled
        near = self._nearest(modelled)
        return max(modelled * near.actual / near.modelled, modelled + near.actual - near.modelled)

    def at_least(self, modelled: float) -> float:
        """For a refusal, after which no report could take back a guess that was too high."""
        if not (modelled and self._reports and (near := self._nearest(modelled)).is_exact):
            return _USUAL_ERROR * modelled
        return min(modelled * near.actual / near.modelled, modelled + near.actual - near.modelled)

    def note(self, modelled: float, actual: float, is_exact: bool = True) -> None:
        if not modelled or not (is_exact or actual < self.at_most(modelled)):
            return
        known = self._reports.get(size := round(log2(modelled)))
        if not (known and known.is_exact) or (is_exact and actual / modelled > known.actual / known.modelled):
            self._reports[size] = _Report(modelled, actual, is_exact)

    def _nearest(self, modelled: float) -> _Report:
        return min(self._reports.values(), key=lambda report: abs(log2(report.modelled / modelled)))
