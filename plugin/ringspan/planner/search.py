"""Choosing the ring's size and the options, and finding the nearest thing that fits."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ringspan.options import Options
from ringspan.planner.hardware import GIB, GPUS_PER_MACHINE, Hardware
from ringspan.planner.memory import Memory, estimate_memory
from ringspan.planner.shape import Shape

MOST_TOKENS = 32 * 2**20  # a plan holds a few integers for each token of the row
MOST_GPUS, LARGEST_RING = 16384, 256  # planning a ring costs the square of its size

_TILES = [{}, {"tile_tokens": 8192}, {"tile_tokens": 8192, "tile_kv_heads": 1}]
_CHECKPOINTS = [{}, {"keep_attention": False}, {"offload": True}, {"offload": True, "keep_attention": False}]


@dataclass(frozen=True)
class Setup:
    cp: int
    options: dict[str, Any]  # those that differ from the defaults
    memory: Memory


@dataclass(frozen=True)
class Search:
    shape: Shape
    hardware: Hardware
    gpus: int
    cp: int | None = None  # None: any that divides the GPUs

    def setups(self, length: int) -> Iterator[Setup]:
        """In order of preference: the cheapest options, and with those the smallest ring."""
        # At cp 1 the flag is off, and with it the tiled loss and the options that these figures count on.
        sizes = [self.cp] if self.cp else [cp for cp in range(2, LARGEST_RING + 1) if not self.gpus % cp] or [1]
        for options in (tiles | checkpoints for checkpoints in _CHECKPOINTS for tiles in _TILES):
            for cp in sizes:
                yield Setup(cp, options, estimate_memory(self.shape, length, self.gpus, cp, Options.parse(options)))

    def fits(self, setup: Setup) -> bool:
        return setup.memory.total <= self.hardware.budget and setup.memory.host <= self.hardware.host_memory * GIB

    def best(self, length: int) -> Setup:
        """The first setup that fits, or else the one that takes the least."""
        setups = list(self.setups(length))
        return next(filter(self.fits, setups), None) or min(setups, key=lambda s: (s.memory.total, s.memory.host))

    def longest(self, offload: bool) -> int:
        """The longest row that fits, in steps of 1024 tokens; 0 if none does."""

        def too_long(length: int) -> bool:
            return not any(self.fits(setup) for setup in self.setups(length) if offload or not setup.memory.host)

        return 1024 * bisect_left(range(1024, MOST_TOKENS + 1, 1024), True, key=too_long)

    def fewest_gpus(self, length: int) -> int | None:
        """With any size of ring; past one machine, in whole machines."""
        counts = [*range(1, GPUS_PER_MACHINE), *range(GPUS_PER_MACHINE, LARGEST_RING, GPUS_PER_MACHINE)]
        for gpus in *counts, *range(LARGEST_RING, MOST_GPUS + 1, LARGEST_RING):
            search = Search(self.shape, self.hardware, gpus, min(gpus, LARGEST_RING))
            if any(map(search.fits, search.setups(length))):
                return gpus
        return None
