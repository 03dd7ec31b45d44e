"""Plain data parallelism, dynamic context parallelism and fixed rings, on the same batches of unpacked sequences.

plain     [==========] [==] [=] [==]      each rank runs what it drew, and all wait for the busiest
cp=2      [============]    [===]         a ring shares its ranks' sequences, and all wait for the busiest ring
dynamic   [===============]               up to 64 ranks share them, unless they are balanced already
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

from ringspan.planner.job import Setup
from ringspan.planner.memory import Memory, estimate_memory
from ringspan.planner.search import MOST_TOKENS, Search, divisors
from ringspan.planner.timing import estimate_time

_LARGEST_POOL, _BALANCED = 64, 1.04  # ranks; the busiest rank's work over the mean
_TIMED_STEPS, _MOST_DRAWS = 48, 2**18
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
    rings = [search.cp] if search.cp else divisors(search.gpus, _LARGEST_POOL)
    sizes: list[Size] = [1, "dynamic", *(cp for cp in rings if cp > 1)] if search.gpus > 1 else [1]
    return [choice for size in sizes if (choice := sample.estimate(size))]


def recommend(choices: list[Choice]) -> Choice | None:
    fitting = [choice for choice in choices if choice.fits]
    fastest = min((choice.seconds for choice in fitting), default=0)
    return next((choice for choice in fitting if choice.seconds <= _WORTH_A_CHANGE * fastest), None)


class _Sample:
    def __init__(self, search: Search, lengths: list[int], batch_size: int) -> None:
        self._search, self._job, draws = search, search.job, random.Random(0)
        count = max(2, min(_TIMED_STEPS, _MOST_DRAWS // (search.gpus * batch_size)))
        self._steps = [[tuple(draws.choices(lengths, k=batch_size)) for _ in range(search.gpus)] for _ in range(count)]
        # A long run meets the longest sequence, which a short sample may miss.
        first, *others = self._steps[0]
        self._with_the_longest = [(max(lengths), *first[1:]), *others]
        self._work = cache(lambda batch, cp: search.work(list(batch), cp))
        self._flops_of = cache(self._flops)

    def estimate(self, size: Size) -> Choice | None:
        """None if a ring's batch is past the planner's limit."""
        rings = [ring for step in (*self._steps, self._with_the_longest) for ring in self._rings(step, size)]
        if max(sum(batch) for batch, _ in rings) > MOST_TOKENS:
            return None
        fullest, cp = max(rings, key=lambda ring: sum(ring[0]) / ring[1])
        mesh = self._mesh(cp)
        setups = [replace(mesh, changes=changes) for changes in self._search.memory_options(mesh, 1)]
        memories = {setup: estimate_memory(self._job, setup, sum(fullest)) for setup in setups}
        fitting = [setup for setup in setups if self._search.fits(memories[setup])]
        roomy = [setup for setup in fitting if not self._search.is_tight(memories[setup])]
        leanest = min(setups, key=lambda setup: memories[setup].total)
        setup = min(roomy or fitting or [leanest], key=lambda setup: self._seconds(fullest, cp, setup))

        busiest = (max(self._rings(step, size), key=lambda ring: self._load(ring[0])) for step in self._steps)
        seconds = sum(self._seconds(batch, cp, setup) for batch, cp in busiest) / len(self._steps)
        tokens = sum(sum(batch) for step in self._steps for batch in step) / len(self._steps)
        return Choice(size, setup, memories[setup], bool(fitting), seconds, tokens)

    def _rings(self, step: list[Batch], size: Size) -> Iterator[tuple[Batch, int]]:
        """Each ring's sequences and size."""
        if size == "dynamic":
            loads = list(map(self._load, step))
            size = 1 if max(loads) <= _BALANCED * sum(loads) / len(loads) else divisors(len(step), _LARGEST_POOL)[-1]
        for start in range(0, len(step), size):
            yield tuple(length for batch in step[start : start + size] for length in batch), size

    def _mesh(self, cp: int) -> Setup:
        return Setup(dp=self._search.gpus // cp, cp=cp)

    def _seconds(self, batch: Batch, cp: int, like: Setup) -> float:
        setup = replace(self._mesh(cp), changes=like.changes)
        return estimate_time(self._job, setup, self._work(batch, cp), sum(batch), packed=True).seconds

    def _load(self, batch: Batch) -> float:
        return sum(map(self._flops_of, batch))

    def _flops(self, length: int) -> float:
        shape = self._job.shape
        pairs = sum(layers * length * min(length / 2, size or length) for (_, size), layers in shape.masks.items())
        return shape.flops.per_token * length + shape.flops.per_pair * pairs
