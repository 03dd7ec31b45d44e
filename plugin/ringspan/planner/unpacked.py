"""Plain data parallelism, dynamic context parallelism and fixed rings, on the same batches of unpacked sequences.

plain     [==========] [==] [=] [==]      each rank runs what it drew, and all wait for the busiest
cp=2      [============]    [===]         a ring shares its ranks' sequences, and all wait for the busiest ring
dynamic   [===============]               up to 64 ranks share them, unless they are balanced already
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

from ringspan.costs.hardware import GPUS_PER_MACHINE
from ringspan.planner.job import Setup
from ringspan.planner.memory import Memory, estimate_memory
from ringspan.planner.search import MOST_TOKENS, Search, divisors
from ringspan.planner.timing import estimate_time
from ringspan.planner.work import Work, count_work, masks_of
from ringspan.schedule.layout import Layout, zigzag_over
from ringspan.schedule.placement import SubRing
from ringspan.schedule.pooling import MOST_RANKS, is_balanced, place_pooled, pools_of

_TIMED_STEPS, _MOST_DRAWS = 48, 2**15
_WORTH_A_CHANGE = 1.05  # how much faster a choice must be than a simpler one

Size = int | Literal["dynamic"]
Batch = tuple[int, ...]  # the lengths of its sequences


class Choice(NamedTuple):
    cp: Size
    setup: Setup  # with the options that the largest batch needs
    memory: Memory  # for that batch
    fits: bool
    seconds: float  # of a mean step
    tokens: float  # in a mean step


def compare(search: Search, lengths: list[int], batch_size: int) -> list[Choice]:
    """Estimate each choice, the simplest first. Each GPU draws `batch_size` of the `lengths` for a step."""
    sample = _Sample(search, lengths, batch_size)
    rings = [search.cp] if search.cp else divisors(search.gpus, MOST_RANKS)
    sizes: list[Size] = [1, "dynamic", *(cp for cp in rings if cp > 1)] if search.gpus > 1 else [1]
    return [choice for size in sizes if (choice := sample.estimate(size))]


def recommend(choices: list[Choice]) -> Choice | None:
    fitting = [choice for choice in choices if choice.fits]
    fastest = min((choice.seconds for choice in fitting), default=0)
    return next((choice for choice in fitting if choice.seconds <= _WORTH_A_CHANGE * fastest), None)


class _Ring(NamedTuple):
    """Ranks that share their sequences in one step: a fixed ring, a pool, or a rank alone."""

    lengths: Batch
    ranks: int
    placed: tuple[SubRing, ...] = ()  # in a pool, for each sequence. A fixed ring divides tokens and work evenly.

    def layout(self) -> Layout:
        return zigzag_over(self.lengths, self.placed, self.ranks)

    def shares(self, amounts: Sequence[float]) -> list[float]:
        """What each rank gets of the sequences' tokens or FLOPs."""
        if not self.placed:
            return [sum(amounts) / self.ranks] * self.ranks
        shares = [0.0] * self.ranks
        for amount, (first, ranks) in zip(amounts, self.placed, strict=True):
            for rank in range(first, first + ranks):
                shares[rank] += amount / ranks
        return shares

    def most_tokens(self) -> float:
        return max(self.shares(self.lengths))


class _Sample:
    def __init__(self, search: Search, lengths: list[int], batch_size: int) -> None:
        self._search, self._job, draws = search, search.job, random.Random(0)
        count = max(2, min(_TIMED_STEPS, _MOST_DRAWS // (search.gpus * batch_size)))
        self._steps = [[tuple(draws.choices(lengths, k=batch_size)) for _ in range(search.gpus)] for _ in range(count)]
        # A long run meets the longest sequence, which a short sample may miss.
        first, *others = self._steps[0]
        self._with_the_longest = [(max(lengths), *first[1:]), *others]
        self._busiest_rank, self._flops_of = cache(self._count_busiest_rank), cache(self._flops)

    def estimate(self, size: Size) -> Choice | None:
        """None if a ring's batch is past the planner's limit."""
        steps = [list(self._rings(step, size)) for step in self._steps]
        rings = list(chain(*steps, self._rings(self._with_the_longest, size)))
        if max(sum(ring.lengths) for ring in rings) > MOST_TOKENS:
            return None
        fullest = max(rings, key=_Ring.most_tokens)
        mesh = self._mesh(fullest)
        setups = [replace(mesh, changes=changes) for changes in self._search.memory_options(mesh, 1)]
        length = round(fullest.most_tokens() * mesh.cp)
        memories = {setup: estimate_memory(self._job, setup, length) for setup in setups}
        fitting = [setup for setup in setups if self._search.fits(memories[setup])]
        roomy = [setup for setup in fitting if not self._search.is_tight(memories[setup])]
        leanest = min(setups, key=lambda setup: memories[setup].total)
        setup = min(roomy or fitting or [leanest], key=lambda setup: self._seconds(fullest, setup))

        busiest = (max(step, key=lambda ring: max(self._loads(ring))) for step in steps)
        seconds = sum(self._seconds(ring, setup) for ring in busiest) / len(steps)
        tokens = sum(sum(batch) for step in self._steps for batch in step) / len(steps)
        return Choice(size, setup, memories[setup], bool(fitting), seconds, tokens)

    def _rings(self, step: list[Batch], size: Size) -> Iterator[_Ring]:
        if size == "dynamic":
            for pool in pools_of(range(len(step)), GPUS_PER_MACHINE):
                yield from self._pool([step[rank] for rank in pool])
        else:
            yield from (_Ring(tuple(chain(*step[start : start + size])), size) for start in range(0, len(step), size))

    def _pool(self, batches: list[Batch]) -> list[_Ring]:
        """Decide and place as the dynamic step does."""
        if is_balanced(list(map(sum, batches)), [sum(map(self._flops_of, batch)) for batch in batches]):
            return [_Ring(batch, 1) for batch in batches]
        lengths, homes = tuple(chain(*batches)), [rank for rank, batch in enumerate(batches) for _ in batch]
        placed = place_pooled(lengths, list(map(self._flops_of, lengths)), homes, len(batches), GPUS_PER_MACHINE)
        return [_Ring(lengths, len(batches), tuple(placed))]

    def _mesh(self, ring: _Ring) -> Setup:
        """A pool has the buffers and the links of its largest sub-ring."""
        gpus, span = self._search.gpus, max((each.ranks for each in ring.placed), default=ring.ranks)
        cp = next(cp for cp in range(span, gpus + 1) if not gpus % cp)
        return Setup(dp=gpus // cp, cp=cp)

    def _seconds(self, ring: _Ring, like: Setup) -> float:
        setup, (tokens, work) = replace(self._mesh(ring), changes=like.changes), self._busiest_rank(ring)
        return estimate_time(self._job, setup, work, round(tokens * setup.cp), packed=True).seconds

    def _count_busiest_rank(self, ring: _Ring) -> tuple[float, Work]:
        """Its tokens, and its attention's work and traffic."""
        if not ring.placed:
            return ring.most_tokens(), self._search.work(list(ring.lengths), ring.ranks)
        layout, loads = ring.layout(), self._loads(ring)
        rank = loads.index(max(loads))
        return max(1, layout.counts[rank]), count_work(layout, masks_of(self._job.shape, list(ring.lengths)), [rank])

    def _loads(self, ring: _Ring) -> list[float]:
        return ring.shares(list(map(self._flops_of, ring.lengths)))

    def _flops(self, length: int) -> float:
        shape = self._job.shape
        pairs = sum(layers * length * min(length / 2, size or length) for (_, size), layers in shape.masks.items())
        return shape.flops.per_token * length + shape.flops.per_pair * pairs
