"""Random numbers that differ between the ranks of a ring, without their generators drifting apart."""

import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_A_RATE_OF_NOISE = re.compile(r"drop|jitter|noise")


@contextmanager
def own_random_stream(rank: int, device: torch.device) -> Iterator[None]:
    """Inside, each rank draws its own dropout. Outside, all have made the same draws: one, or none."""
    generators = _generators(device)
    outside = [generator.get_state() for generator in generators]
    seed = _draw() + rank
    fresh = [generator.manual_seed(seed).get_state() for generator in generators]
    try:
        yield
    finally:
        used = any(not g.get_state().equal(state) for g, state in zip(generators, fresh, strict=True))
        for generator, state in zip(generators, outside, strict=True):
            generator.set_state(state)
        if used:
            _draw()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, all ranks that give the same seed draw the same. Outside, none has made a draw."""
    generators = _generators(device)
    outside = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, outside, strict=True):
            generator.set_state(state)


def undoing_draws(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, the generators of the host and of `device` are as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def drawing_again_after_an_error(device: torch.device) -> Iterator[None]:
    """Restore the random generators if the block raises."""
    before = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        yield
    except Exception:
        for generator, state in before:
            generator.set_state(state)
        raise


def random_state(device: torch.device) -> Tensor:
    """The state of torch's generators, and of Python's and NumPy's global ones, as one vector of integers."""
    _, python_words, _ = random.getstate()
    _, numpy_words, place, *_ = np.random.get_state()
    words = np.concatenate([python_words, numpy_words, [place]]).astype(np.int64)
    return torch.cat([torch.from_numpy(words), *(g.get_state().view(torch.int64) for g in _generators(device))])


def adopt_random_state(state: Tensor, device: torch.device) -> None:
    generators, words = _generators(device), 625  # of a Mersenne Twister, with its place
    python_words, numpy_words, *of_torch = state.split([words, words, *(len(g.get_state()) // 8 for g in generators)])
    random.setstate((random.Random.VERSION, tuple(python_words.tolist()), None))
    np.random.set_state(("MT19937", numpy_words[:-1].numpy().astype(np.uint32), int(numpy_words[-1]), 0, 0.0))
    for generator, values in zip(generators, of_torch, strict=True):
        generator.set_state(values.clone().view(torch.uint8))


def has_dropout(module: nn.Module) -> bool:
    """Whether the module's attributes suggest active dropout. A caller that relies on a no must watch for draws."""
    return module.training and has_dropout_in_training(module)


def has_dropout_in_training(module: nn.Module) -> bool:
    if "Dropout" in type(module).__name__:
        return bool(getattr(module, "p", True))
    rates = (value for name, value in vars(module).items() if _A_RATE_OF_NOISE.search(name))
    return any(type(rate) in (int, float) and rate > 0 for rate in rates)


def _generators(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
