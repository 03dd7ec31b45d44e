"""Trying every mesh with every set of options, and ranking by estimated time those that fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from ringspan.costs.hardware import GIB, GPUS_PER_MACHINE
from ringspan.planner.job import Job, Setup
from ringspan.planner.memory import Memory, estimate_memory
from ringspan.planner.shape import Shape
from ringspan.planner.timing import Timing, estimate_time
from ringspan.planner.weights import stored
from ringspan.planner.work import Work, count_work, masks_of
from ringspan.schedule.layout import Layout

MOST_TOKENS = 32 * 2**20  # a plan holds a few integers for each token of the row
MOST_GPUS, LARGEST_RING = 16384, 256  # planning a ring costs the square of its size

_TILE_TOKENS, _PASSES_OVER_HEADS = 8192, 8
_CHECKPOINTS = [{}, {"keep_attention": False}, {"offload": True}, {"offload": True, "keep_attention": False}]
_LENGTH_UNIT = 1024
# Memory is an estimate, and a job that runs out loses more than a few percent. So past this share of the usable
# memory, each further percent of it must buy a percent of speed.
ROOMY = 0.9


class Candidate(NamedTuple):
    setup: Setup
    memory: Memory
    timing: Timing


@dataclass(frozen=True)
class Search:
    job: Job
    gpus: int
    cp: int | None = None  # None: any that divides the GPUs

    def ranking(self, docs: list[int]) -> list[Candidate]:
        """Rank the meshes that fit, each with the simplest of its best options. Of equals, short steps lead."""
        length, work = sum(docs), cache(partial(self.work, docs))
        packed = is_packed(self.job.shape, docs)
        best: dict[tuple[int, ...], Candidate] = {}
        for setup in self.setups():
            if self.fits(memory := estimate_memory(self.job, setup, length)):
                timing = estimate_time(self.job, setup, work(setup.ring), length, packed)
                mesh, candidate = (setup.cp, setup.tp, setup.pp), Candidate(setup, memory, timing)
                if mesh not in best or self._merit(candidate) > self._merit(best[mesh]):
                    best[mesh] = candidate
        return sorted(best.values(), key=lambda each: (-self._merit(each), each.timing.seconds))

    def _merit(self, candidate: Candidate) -> float:
        return candidate.timing.tokens_per_second / (1 + max(0, self._fill(candidate.memory) - ROOMY))

    def is_tight(self, memory: Memory) -> bool:
        return self._fill(memory) > ROOMY

    def _fill(self, memory: Memory) -> float:
        return memory.total / max(1, self.job.hardware.budget - memory.nccl)

    def leanest(self, length: int) -> Setup:
        """Return the setup that comes nearest to fitting, for a sequence that does not fit."""

        def sizes(setup: Setup) -> tuple[int, int]:
            memory = estimate_memory(self.job, setup, length)
            return memory.total + memory.nccl, memory.host

        return min(self.setups(), key=sizes)

    def fits(self, memory: Memory) -> bool:
        hardware = self.job.hardware
        return memory.total + memory.nccl <= hardware.budget and memory.host <= hardware.host_memory * GIB

    def longest(self, offload: bool) -> tuple[int, Setup | None]:
        """Return the longest sequence that fits, in steps of 1024 tokens, and the simplest setup for it."""
        longest, best = 0, None
        for setup in sorted(self.setups(), key=lambda setup: -setup.cp):  # large rings soon rule the others out
            is_too_long = partial(self._is_too_long, setup)
            longer = range(longest + _LENGTH_UNIT, MOST_TOKENS + 1, _LENGTH_UNIT)
            if longer and (offload or not setup.options.offload) and not is_too_long(longer[0]):
                longest, best = longer[bisect_left(longer, True, key=is_too_long) - 1], setup
        return longest, best

    def fewest_gpus(self, length: int) -> int | None:
        """Return the fewest GPUs that fit this sequence length at any cp; past one machine, in full machines."""
        counts = [*range(1, GPUS_PER_MACHINE), *range(GPUS_PER_MACHINE, LARGEST_RING, GPUS_PER_MACHINE)]
        counts += range(LARGEST_RING, MOST_GPUS + 1, LARGEST_RING)
        return next((gpus for gpus in counts if replace(self, gpus=gpus, cp=None)._takes(length)), None)

    def setups(self) -> Iterator[Setup]:
        """List the setups to try, the simplest first."""
        return (setup for mesh in self.meshes() for setup in self._with_options(mesh))

    def meshes(self) -> Iterator[Setup]:
        limits, training = self.job.shape.limits, self.job.training
        stages = divisors(self.gpus, most=limits.stages if training.pipeline else 1)
        # At cp 1 a config leaves ringspan off, and with it the tiled loss and the options that the figures count on.
        least_cp = 1 if training.pipeline or self.gpus == 1 else 2
        rings = [self.cp] if self.cp else [cp for cp in divisors(self.gpus, LARGEST_RING) if cp >= least_cp] or [1]
        splits_weights = training.zero is None and training.dtype != "nf4"
        for pp, tp, cp in product(stages, limits.tp if splits_weights else [1], rings):
            dp, spare = divmod(self.gpus, pp * cp * tp)
            # What is left for cp 1 is a plain call of `parallelize`, which has no ZeRO.
            if spare or (tp > 1 and cp < least_cp) or (cp == 1 and training.zero is not None):
                continue
            microbatches, spare = divmod(training.rows or dp * pp, dp)
            if not spare and microbatches >= pp:
                yield Setup(dp, cp, tp, pp, microbatches=microbatches)

    def _with_options(self, mesh: Setup) -> Iterator[Setup]:
        for parallel in self._parallel_options(mesh):
            for options in self.memory_options(mesh, parallel.get("head_parallel", 1)):
                yield replace(mesh, changes=parallel | options)

    def _parallel_options(self, mesh: Setup) -> Iterator[dict[str, int]]:
        shape = self.job.shape
        heads, kv_heads = shape.heads // mesh.tp, max(1, shape.kv_heads // mesh.tp)
        by_heads = [
            size
            for size in divisors(mesh.cp, most=GPUS_PER_MACHINE if shape.limits.head_parallel else 1)
            if not heads % size and not max(size, kv_heads) % min(size, kv_heads)
        ]
        by_experts = shape.limits.expert_parallel if self.job.training.zero is None else [1]
        for experts, head_parallel in product((size for size in by_experts if not mesh.shards % size), by_heads):
            sizes = {"head_parallel": head_parallel, "expert_parallel": experts}
            yield {name: size for name, size in sizes.items() if size > 1}

    def memory_options(self, mesh: Setup, head_parallel: int) -> Iterator[dict[str, Any]]:
        tiles: list[dict[str, Any]] = [{}, {"tile_tokens": _TILE_TOKENS}]
        if (kv_heads := self.job.shape.kv_heads // (mesh.tp * head_parallel)) > 1:
            tiles.append(tiles[1] | {"tile_kv_heads": -(-kv_heads // _PASSES_OVER_HEADS)})
        return (each | checkpoints for checkpoints in _CHECKPOINTS for each in tiles)

    def _is_too_long(self, setup: Setup, length: int) -> bool:
        return not self.fits(estimate_memory(self.job, setup, length))

    def _takes(self, length: int) -> bool:
        """Whether any setup fits this sequence length. More replicas never need less memory than a larger ring."""
        meshes = [mesh for mesh in self.meshes() if mesh.dp == 1 or mesh.cp == LARGEST_RING]
        roomy = [mesh for mesh in meshes if sum(stored(self.job, mesh)[:3]) < self.job.hardware.budget]
        return not all(self._is_too_long(setup, length) for mesh in roomy for setup in self._with_options(mesh))

    def work(self, docs: list[int], ring: int) -> Work:
        """Count the work of the first, middle and last rank. Under zigzag they stand for the others."""
        return count_work(Layout.zigzag(docs, ring), masks_of(self.job.shape, docs), {0, ring // 2, ring - 1})


def is_packed(shape: Shape, docs: list[int]) -> bool:
    """Whether attention needs a variable-length kernel: for several documents, windows or chunks."""
    return len(docs) > 1 or any(size for _, size in shape.masks)


def divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]
