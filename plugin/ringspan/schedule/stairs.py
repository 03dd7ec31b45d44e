"""Cutting a staircase of flat tiles into a few tall ones.

Under a block-causal mask, each block of queries has a tile of its own, with nearly the keys of the one before. A kernel
would read those keys, and write their gradient, once for each step. The same number of tiles can share them instead:

    a . . . . . .        a . . . . . .
    b b . . . . .        b b . . . . .
    c c c . . . .        b b c . . . .      Step m takes as many steps' keys, and serves as many steps'
    d d d d . . .   ->   d d d d . . .      queries, as the greatest power of two that divides m.
    e e e e e . .        d d d d e . .
    f f f f f f .        d d d d f f .
    g g g g g g g        d d d d f f g
"""

import torch
from torch.nn.functional import pad

from ringspan.schedule.tiles import Tiles

_FEWEST_STEPS = 8


def without_stairs(tiles: Tiles) -> Tiles:
    """For tiles that have each query once. The result goes through the queries once for each size of tile."""
    if len(tiles.table) < _FEWEST_STEPS:
        return tiles
    q_start, q_stop, k_start, k_stop, low, high = tiles.table.T
    is_full = (low <= k_start - (q_stop - 1)) & (high >= k_stop - 1 - q_start)
    grows = (q_start[1:] == q_stop[:-1]) & (k_start[1:] == k_start[:-1]) & (k_stop[1:] > k_stop[:-1])
    begins = pad(~(grows & is_full[1:] & is_full[:-1]), (1, 0), value=True)
    firsts, stair, number = begins.nonzero()[:, 0], begins.cumsum(0) - 1, torch.arange(len(begins), device="cpu")
    first, steps = firsts[stair], pad(firsts, (0, 1), value=len(begins)).diff()[stair]
    if not (is_step := steps >= _FEWEST_STEPS).any():
        return tiles

    step = number - first + 1
    size = (step & -step).where(is_step, 1)
    q_stop = q_stop[(number + size).minimum(first + steps) - 1]
    k_start = k_stop[number - size].where(size < step, k_start)
    tall = torch.stack([q_start, q_stop, k_start, k_stop, k_start - (q_stop - 1), k_stop - 1 - q_start], dim=1)
    return Tiles(tall.where(is_step[:, None], tiles.table)[size.argsort(stable=True)])
