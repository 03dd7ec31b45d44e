"""A shuffled order that can be read at any place, without being made whole. It is a Feistel network."""

import math

import torch
from torch import Tensor

_ROUNDS = 8
_LOW_32_BITS = 0xFFFFFFFF


def shuffled(places: Tensor, count: int, keys: Tensor) -> Tensor:
    """What stands at each of `places` in a permutation of `range(count)`. Each key picks a permutation of its own."""
    side = math.isqrt(count - 1) + 1
    values, keys = places.clone(), scrambled(keys)
    pending = torch.arange(len(places))
    while len(pending):  # the square has a few more cells than `count`; a value that lands on one goes round again
        values[pending] = _permute_square(values[pending], side, keys[pending])
        pending = pending[values[pending] >= count]
    return values


def scrambled(values: Tensor) -> Tensor:
    """A hash of 32 bits. Unlike a generator's draws, it is the same in every version of torch."""
    values = values & _LOW_32_BITS
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return values ^ (values >> 16)


def _permute_square(cells: Tensor, side: int, keys: Tensor) -> Tensor:
    """Each round slides the lines of the square by random amounts and transposes it, so no two cells ever meet."""
    line, column = cells // side, cells % side
    for turn in range(_ROUNDS):
        line, column = column, (line + scrambled(keys ^ (column * _ROUNDS + turn))) % side
    return line * side + column
