"""Sorting the regions of a `mask_mod` into empty, regular and irregular ones. No verdict rests on a sample.

A *regular* region shows all its pairs, so a fused kernel computes it. An *irregular* one needs a kernel that reads the
mask. Interval arithmetic decides what it can, and halves the other regions until one block of keys is left:

    | ?                             |
    | regular       | ?             |
                    | ?     | empty |
                    | r | ? |               what is left is evaluated pair by pair
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.bounds import DIAGONALS, KEYS, Bounds
from ringspan.schedule.regions import NO_DIAGONAL, cropped, intersection, no_regions, rectangles
from ringspan.schedule.tiles import count_pairs
from ringspan.schedule.traced import TracedMod

_MOST_DIAGONALS = 8  # along which regions are cut. A window has two, and a dilated one too many.
_PAIRS_AT_ONCE = 2**20


def classify(mod: TracedMod, bounds: Bounds, regions: Tensor, sequence: int, heads: int) -> tuple[Tensor, Tensor]:
    """The regular and the irregular parts of regions that are cut at the query edges of `bounds`."""
    regular, undecided = _bisect(bounds, _along_diagonals(regions, bounds.changes[DIAGONALS]))
    irregular = no_regions()
    if bounds.has_every_rule and len(undecided):  # the bounds have then found the diagonals already
        is_mixed = _has_mixed_corners(mod, undecided, sequence, heads)
        irregular, undecided = undecided[is_mixed], undecided[~is_mixed]
    found = [(regular, irregular)]
    if len(undecided):
        area = int((undecided[:, 1] - undecided[:, 0]).max() * (undecided[:, 3] - undecided[:, 2]).max())
        found += [
            _evaluate(mod, some, sequence, heads) for some in undecided.split(_PAIRS_AT_ONCE // area // heads + 1)
        ]
    regular, irregular = map(torch.cat, zip(*found, strict=True))
    return regular, irregular


def _along_diagonals(regions: Tensor, changes: Tensor) -> Tensor:
    """Cut into bands, in each of which a comparison such as `q >= kv` has one result."""
    if len(changes) > _MOST_DIAGONALS:
        return regions
    lows, highs = pad(changes, (1, 0), value=-NO_DIAGONAL), pad(changes - 1, (0, 1), value=NO_DIAGONAL)
    bands = torch.stack([lows * 0, lows * 0 + NO_DIAGONAL] * 2 + [lows, highs], dim=1)
    return cropped(intersection(regions[:, None], bands).flatten(0, 1))


def _bisect(bounds: Bounds, regions: Tensor) -> tuple[Tensor, Tensor]:
    """The regions that are surely regular, and the blocks about which the bounds say nothing."""
    regular, undecided, edges = [no_regions()], [no_regions()], bounds.edges[KEYS]
    while len(regions):
        least, greatest = bounds.within(regions)
        regular.append(regions[least > 0])
        regions = regions[least < greatest]
        first = torch.searchsorted(edges, regions[:, 2].contiguous(), right=True)  # the edges inside each
        stop = torch.searchsorted(edges, regions[:, 3].contiguous())
        undecided.append(regions[first == stop])
        left, right = regions[first < stop], regions[first < stop]
        left[:, 3] = right[:, 2] = edges[((first + stop) // 2)[first < stop]]
        regions = cropped(torch.cat([left, right]))
    return torch.cat(regular), torch.cat(undecided)


def _shown(mod: TracedMod, sequence: int, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """[heads or 1, regions, queries, keys], for indices that broadcast to the last three."""
    b, h = queries.new_full((1, 1, 1, 1), sequence), torch.arange(heads, device="cpu").view(-1, 1, 1, 1)
    return mod.on_grid(b, h, queries[None], keys[None]).expand(-1, *torch.broadcast_shapes(queries.shape, keys.shape))


def _has_mixed_corners(mod: TracedMod, regions: Tensor, sequence: int, heads: int) -> Tensor:
    """One pair that is shown and one that is not prove a region to be neither empty nor full."""
    q_start, q_stop, k_start, k_stop, low, high = regions.T[..., None, None]
    queries = torch.cat([q_start.maximum(k_start - high), q_stop.minimum(k_stop - low) - 1], dim=1)
    keys = torch.cat([k_start.maximum(queries + low), (k_stop - 1).minimum(queries + high)], dim=2)
    shown = _shown(mod, sequence, heads, queries, keys).movedim(1, 0).flatten(1)
    return shown.any(1) & ~shown.all(1)


def _evaluate(mod: TracedMod, regions: Tensor, sequence: int, heads: int) -> tuple[Tensor, Tensor]:
    """Shrink each region round the pairs that it shows. It is regular if they then fill it."""
    q_start, q_stop, k_start, k_stop, low, high = regions.T[..., None, None]
    queries = q_start + torch.arange(int((q_stop - q_start).max()), device="cpu")[:, None]  # [regions, queries, 1]
    keys = k_start + torch.arange(int((k_stop - k_start).max()), device="cpu")  # [regions, 1, keys]
    inside = (keys >= queries + low) & (keys < k_stop.minimum(queries + high + 1) * (queries < q_stop))
    shown = _shown(mod, sequence, heads, queries.minimum(q_stop - 1), keys.minimum(k_stop - 1)) & inside
    by_any, by_all = (shown[0], shown[0]) if len(shown) == 1 else (shown.any(0), shown.all(0))

    sees_keys, first = by_any.max(2)  # each [regions, queries]
    first, last = first + k_start[:, 0], keys[:, :, -1] - by_any.flip(2).max(2).indices
    own = queries[..., 0]
    lower = [x.where(sees_keys, NO_DIAGONAL).amin(1) for x in (first, first - own)]
    upper = [x.where(sees_keys, -NO_DIAGONAL).amax(1) for x in (last + 1, last - own)]
    hulls = torch.stack([*regions.T[:2], lower[0], upper[0], lower[1], upper[1]], dim=1)
    is_seen = sees_keys.any(1)
    hulls, pairs = hulls[is_seen], by_all.flatten(1).count_nonzero(1)[is_seen]
    is_regular = pairs == count_pairs(*_with_queries_cropped(hulls).T)
    # An irregular region keeps its sides, so that it can be joined with its neighbours.
    return hulls[is_regular], regions[is_seen][~is_regular]


def _with_queries_cropped(regions: Tensor) -> Tensor:
    _, _, k_start, k_stop, low, high = regions.T
    return intersection(regions, rectangles(k_start - high, k_stop - low, k_start, k_stop))
