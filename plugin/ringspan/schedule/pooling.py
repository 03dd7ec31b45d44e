"""Placing the sequences that data-parallel ranks have pooled, so that all get the same arithmetic and few bytes move.

Longest first, each sequence goes to the smallest sub-ring that has room for it. It prefers the rank that it
came from, and then that rank's machine:

    rank      0              1       2       3
    brought   A A A A A A    B b     C       D d
    placed    A A A | A A A  |  C B  |  D d b      A is cut over two ranks, B and b move whole, and the rest stay

Unlike `placement.py`, it balances the sum of the weights' and attention's arithmetic, and so cuts far less.
Sub-rings nest as in `sub_rings.py`. One of 5 ranks would send less than one of 8, but idle in some ring steps.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from ringspan.schedule.placement import SubRing
from ringspan.schedule.sub_rings import branching

MOST_RANKS = 64  # in a pool, so that neither the planning nor its messages grow with the job
_BALANCED = 1.03  # the busiest rank over the mean, up to which nothing moves
_MOST_WORK, _MOST_TOKENS = 1.02, 1.25  # on a rank, over the mean. The second keeps memory near the mean's.
# The most of a rank's work that one sequence may take, in each attempt. A long sequence has much work in few tokens,
# so ranks that it fills leave too many tokens to the others. Cutting it further makes room for short ones beside it.
_SHARES = 1, 0.85, 0.7, 0.5, 0.35, 0.25, 0.1, 0.03, 0.01


def imbalance(loads: Sequence[float]) -> float:
    """The busiest rank over the mean."""
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


def is_balanced(tokens: Sequence[float], work: Sequence[float]) -> bool:
    """For each rank's own totals."""
    return imbalance(work) <= _BALANCED and imbalance(tokens) <= _MOST_TOKENS


def pools_of(ranks: Sequence[int], machine: int) -> list[Sequence[int]]:
    """The fewest pools of neighbouring ranks, of nearly equal numbers of whole machines."""
    machine = min(machine, MOST_RANKS)
    machines = -(-len(ranks) // machine)
    count = -(-machines // (MOST_RANKS // machine))
    return [ranks[machines * n // count * machine : machines * (n + 1) // count * machine] for n in range(count)]


def place_pooled(
    lengths: Sequence[int], work: Sequence[float], homes: Sequence[int], ranks: int, machine: int
) -> list[SubRing]:
    """The sub-ring of each sequence. `homes` are the ranks that brought them, and `machine` the ranks in a machine."""
    longest_first = sorted(range(len(lengths)), key=work.__getitem__, reverse=True)
    for share in _SHARES:
        loads, placed = _Loads(sum(lengths) / ranks, sum(work) / ranks, ranks, machine, share), {}
        for number in longest_first:
            if (found := loads.add(lengths[number], work[number], homes[number])) is None:
                break
            placed[number] = found
        else:
            return [placed[number] for number in range(len(lengths))]
    return [SubRing(0, ranks)] * len(lengths)


class _Loads:
    """The tokens and the work that each rank has been given so far."""

    def __init__(self, mean_tokens: float, mean_work: float, ranks: int, machine: int, share: float) -> None:
        self._tokens, self._work, self._machine = [0.0] * ranks, [0.0] * ranks, machine
        self._most_tokens, self._most_work = _MOST_TOKENS * mean_tokens, _MOST_WORK * mean_work
        self._largest_part, self._sizes = share * self._most_work, [*accumulate(branching(ranks), mul, initial=1)]

    def add(self, length: int, work: float, home: int) -> SubRing | None:
        """Put a sequence on the smallest sub-ring that has room, if there is one."""
        ranks, machine_start = len(self._work), home - home % self._machine
        for size in self._sizes:
            if work / size > self._largest_part and size < ranks:
                continue
            for start, stop in (home, home + 1), (machine_start, machine_start + self._machine), (0, ranks):
                firsts = range(start - start % size, min(stop, ranks), size)
                first = self._least_busy(firsts, self._most_tokens - length / size, self._most_work - work / size)
                if first is not None:
                    for rank in range(first, first + size):
                        self._tokens[rank] += length / size
                        self._work[rank] += work / size
                    return SubRing(first, size)
        return None

    def _least_busy(self, firsts: range, most_tokens: float, most_work: float) -> int | None:
        """The first rank of the least busy of these sub-rings, among those whose ranks are all within both limits."""
        best, size = None, firsts.step
        for first in firsts:
            if self._work[first] <= most_work and self._tokens[first] <= most_tokens:  # this rules most of them out
                busiest = max(self._work[first : first + size])
                if busiest <= most_work and max(self._tokens[first : first + size]) <= most_tokens:
                    best, most_work = first, busiest
        return best
