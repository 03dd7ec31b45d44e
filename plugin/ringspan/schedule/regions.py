"""Tables of regions of the attention matrix, and the `Mask` that they add up to.

A *region* is a tile in the numbers of a whole sequence, and a table is [regions, 6], with the fields of `Tile`.
A *strip* is the regions that have the same queries. Strips do not overlap, so the n-th regions of all strips give
each query at most one interval of keys, and that is a part of a `Mask`:

    1 1 . . . . . .
    1 1 1 1 . . . .
    1 . 2 2 2 2 . .       a window with a sink token, in two parts
    1 . . . 2 2 2 2
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Ranges

NO_DIAGONAL = 2**40  # a band that reaches this far cuts nothing off


def rectangles(q_start: Tensor, q_stop: Tensor, k_start: Tensor, k_stop: Tensor) -> Tensor:
    far = torch.full_like(q_start, NO_DIAGONAL)
    return torch.stack([q_start, q_stop, k_start, k_stop, -far, far], dim=1)


def no_regions() -> Tensor:
    return torch.empty(0, 6, dtype=torch.int64, device="cpu")


def cropped(regions: Tensor) -> Tensor:
    """Without the empty regions, and with only the keys and diagonals that hold a pair. The queries stay."""
    q_start, q_stop, k_start, k_stop, low, high = regions.T
    k_start, k_stop = k_start.maximum(q_start + low), k_stop.minimum(q_stop + high)
    low, high = low.maximum(k_start - (q_stop - 1)), high.minimum(k_stop - 1 - q_start)
    table = torch.stack([q_start, q_stop, k_start, k_stop, low, high], dim=1)
    return table[(q_start < q_stop) & (k_start < k_stop) & (low <= high)]


def in_strips(regions: Tensor, edges: Tensor) -> Tensor:
    """Cut at these sorted queries, among which are the first and the end."""
    first = torch.searchsorted(edges, regions[:, 0].contiguous(), right=True) - 1
    counts = torch.searchsorted(edges, regions[:, 1].contiguous()) - first
    strip, pieces = Ranges(first, counts).expanded(), regions.repeat_interleave(counts, dim=0)
    pieces[:, 0], pieces[:, 1] = pieces[:, 0].maximum(edges[strip]), pieces[:, 1].minimum(edges[strip + 1])
    return pieces


def clipped(regions: Tensor, limits: Tensor) -> Tensor:
    """The parts inside `limits`, which are in order and have each query once. Strips must be cut at their edges."""
    limit = limits[torch.searchsorted(limits[:, 0].contiguous(), regions[:, 0].contiguous(), right=True) - 1]
    return cropped(intersection(regions, limit))


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """Region by region. The columns are lower and upper bounds in turn."""
    return torch.where(torch.arange(6, device="cpu") % 2 == 0, a.maximum(b), a.minimum(b))


def joined(regions: Tensor) -> Tensor:
    """In the order of strips and then keys, with neighbours that meet along a whole side made one."""
    if not len(regions):
        return regions
    regions = regions[((regions[:, 0] << 31) + regions[:, 2]).argsort()]
    q_start, q_stop, k_start, k_stop, low, high = regions.T
    # Every query must see the last key of the left one, and the first key of the right one.
    open_right = (high >= k_stop - 1 - q_start) & (low <= k_stop - (q_stop - 1))
    open_left = (low <= k_start - (q_stop - 1)) & (high >= k_start - 1 - q_start)
    goes_on = (q_start[1:] == q_start[:-1]) & (k_start[1:] == k_stop[:-1]) & open_right[:-1] & open_left[1:]
    first, last = regions[pad(~goes_on, (1, 0), value=True)], regions[pad(~goes_on, (0, 1), value=True)]
    return torch.where(torch.arange(6, device="cpu") % 2 == 0, first, last)


def shifted(regions: Tensor, queries: int, keys: int) -> Tensor:
    return regions + regions.new_tensor([queries, queries, keys, keys, keys - queries, keys - queries])


def as_mask(regular: Tensor, irregular: Tensor, queries: int) -> Mask:
    """From tables in the order of their strips."""
    first, *others = _parts(regular, queries) or [_part(no_regions(), queries)]
    return replace(first, others=tuple(others), irregular=tuple(_parts(irregular, queries)))


def _parts(regions: Tensor, queries: int) -> list[Mask]:
    if not len(regions):
        return []
    q_start = regions[:, 0].contiguous()
    place_in_strip = torch.arange(len(regions), device="cpu") - torch.searchsorted(q_start, q_start)
    by_place = regions[place_in_strip.argsort(stable=True)].split(place_in_strip.bincount().tolist())
    return [_part(each, queries) for each in by_place]


def _part(regions: Tensor, queries: int) -> Mask:
    """For regions in order, of which no two share a query. A query that is in none sees no key."""
    q_start, q_stop, k_start, k_stop, low, high = regions.T
    first, last = q_start.maximum(k_start - high), q_stop.minimum(k_stop - low) - 1  # those that see a key
    bends = (turn.clamp(first, last) for turn in (k_start - low, k_stop - 1 - high))
    ends = first.new_tensor([0, queries - 1])
    listed = torch.cat([ends, first - 1, first, *bends, last, last + 1]).clamp_(0, queries - 1).unique()
    if not len(regions):
        return Mask(listed, torch.zeros_like(listed), torch.zeros_like(listed))
    region = (torch.searchsorted(first, listed, right=True) - 1).clamp_(min=0)
    sees_keys = (listed >= first[region]) & (listed <= last[region])
    start = k_start[region].maximum(listed + low[region]) * sees_keys
    stop = k_stop[region].minimum(listed + high[region] + 1) * sees_keys

    slopes = torch.stack([start.diff(), stop.diff()]) // listed.diff()
    goes_straight_on = ((slopes.diff() == 0) & (slopes[:, 1:] >> 1 == 0)).all(0) & (sees_keys[2:] == sees_keys[:-2])
    kept = pad(~goes_straight_on, (1, 1), value=True)[: len(listed)]
    return Mask(listed[kept], start[kept], stop[kept])
