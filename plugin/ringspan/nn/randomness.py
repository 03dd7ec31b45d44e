"""Random numbers that differ between the ranks of a ring, without their generators drifting apart."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_random_stream(rank: int, device: torch.device) -> Iterator[None]:
    """Inside, each rank draws its own dropout. Outside, all have made the same draws: one, or none."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    outside = [generator.get_state() for generator in generators]
    seed = _draw() + rank
    seeded = [generator.manual_seed(seed).get_state() for generator in generators]
    try:
        yield
    finally:
        used = any(not g.get_state().equal(state) for g, state in zip(generators, seeded, strict=True))
        for generator, state in zip(generators, outside, strict=True):
            generator.set_state(state)
        if used:
            _draw()


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
