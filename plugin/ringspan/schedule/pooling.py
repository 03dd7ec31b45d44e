"""Placing the sequences that data-parallel ranks have pooled, so that all get the same arithmetic and few bytes move.

Longest first, each sequence goes to the fewest neighbouring ranks that have room for it. It prefers the rank that it
came from, and then that rank's machine:

    rank      0              1       2       3
    brought   A A A A A A    B b     C       D d
    placed    A A A | A A A  |  C B  |  D d b      A is cut over two ranks, B and b move whole, and the rest stay

Unlike `placement.py`, it balances the sum of the weights' and attention's arithmetic, and so cuts far less.
"""

from collections.abc import Iterator, Sequence

from ringspan.schedule.placement import SubRing

MOST_RANKS = 64  # in a pool, so that neither the planning nor its messages grow with the job
_BALANCED = 1.03  # the busiest rank over the mean, up to which nothing moves
_MOST_WORK, _MOST_TOKENS = 1.02, 1.25  # on a rank, over the mean. The second keeps memory near the mean's.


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
    longest_first, spread = sorted(range(len(lengths)), key=work.__getitem__, reverse=True), 0
    while True:
        for stays_near in True, False:
            loads, placed = _Loads(lengths, work, ranks, machine), {}
            for place, number in enumerate(longest_first):
                sizes = [ranks] if place < spread else loads.sizes
                home = homes[number] if stays_near else None
                if (found := loads.add(lengths[number], work[number], sizes, home)) is None:
                    break
                placed[number] = found
            else:
                return [placed[number] for number in range(len(lengths))]
        spread = 2 * spread + 1  # the longest go over all ranks, which in the end fits whatever the lengths are


class _Loads:
    def __init__(self, lengths: Sequence[int], work: Sequence[float], ranks: int, machine: int) -> None:
        self._tokens, self._work, self._machine = [0.0] * ranks, [0.0] * ranks, min(machine, ranks)
        self._most_tokens, self._most_work = _MOST_TOKENS * sum(lengths) / ranks, _MOST_WORK * sum(work) / ranks
        # A sub-ring lies inside one machine, or else takes whole ones.
        self.sizes = [*range(1, self._machine), *range(self._machine, ranks, self._machine), ranks]

    def add(self, length: int, work: float, sizes: Sequence[int], home: int | None) -> SubRing | None:
        """Put a sequence on the smallest sub-ring that has room, if there is one."""
        for size in sizes:
            room = self._most_tokens - length / size, self._most_work - work / size
            if size == 1 and home is not None and self._has_room(SubRing(home, 1), *room):
                rings = [SubRing(home, 1)]
            else:
                rings = [ring for ring in self._sub_rings(size) if self._has_room(ring, *room)] if room[1] >= 0 else []
            if rings:
                chosen = min(rings, key=lambda ring: self._cost(ring, home))
                for rank in range(chosen.first, chosen.first + size):
                    self._tokens[rank] += length / size
                    self._work[rank] += work / size
                return chosen
        return None

    def _sub_rings(self, size: int) -> Iterator[SubRing]:
        machine = self._machine
        for first in range(len(self._work) - size + 1):
            if first % machine + size <= machine or first % machine == 0:
                yield SubRing(first, size)

    def _has_room(self, ring: SubRing, tokens: float, work: float) -> bool:
        ranks = slice(ring.first, ring.first + ring.ranks)
        return max(self._work[ranks]) <= work and max(self._tokens[ranks]) <= tokens

    def _cost(self, ring: SubRing, home: int | None) -> tuple[bool, float]:
        first, last = ring.first // self._machine, (ring.first + ring.ranks - 1) // self._machine
        leaves_the_machine = home is not None and not first <= home // self._machine <= last
        return leaves_the_machine, max(self._work[ring.first : ring.first + ring.ranks])
