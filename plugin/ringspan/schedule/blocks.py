"""The full and the partial blocks of a mask that is given as a tensor or as a `BlockMask`, as tables of regions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ringspan.schedule import regions
from ringspan.schedule.traced import digest

BLOCK = 128  # tokens on each side of the smallest region that is classified, as in FlexAttention
_FEW_GAPS = 64  # in a key-padding mask. With more, and more than one in a block, kernels read the mask.
FULL, PARTIAL, BIASED = 1, 2, 3
_read_lists = WeakIdKeyDictionary()  # by a BlockMask's indices, which are too large to read for each layer


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int  # in one sequence
    keys: int
    shares_keys: bool = False  # one sequence of keys serves the whole batch


class Blocks(NamedTuple):
    """One sequence's regions, as far as the mask's own form tells them apart."""

    full: Tensor
    partial: Tensor  # the mask_mod decides
    biased: Tensor


def tensor_blocks(shown: Tensor, biased: Tensor | None, sizes: Sizes) -> list[Blocks]:
    def kinds(queries: int, keys: int) -> Tensor:
        is_seen, is_full = (_pooled(shown, side, queries, keys) for side in (Tensor.any, Tensor.all))
        grid = torch.where(is_full, FULL, PARTIAL) * is_seen
        return (grid if biased is None else grid.masked_fill(_pooled(biased, Tensor.any, queries, keys), BIASED)).cpu()

    queries, keys = (BLOCK if size > 1 else full for size, full in zip(shown.shape[2:], sizes[2:4], strict=True))
    if shown.shape[2] == 1 < shown.shape[3]:  # key padding is cut at its very tokens
        by_key = kinds(queries, 1)
        if by_key.diff().count_nonzero(2).max() <= 2 * _FEW_GAPS + sizes.keys // BLOCK:
            return [_grid_blocks(grid, queries, 1, sizes) for grid in by_key]
    return [_grid_blocks(grid, queries, keys, sizes) for grid in kinds(queries, keys)]


def _pooled(flags: Tensor, reduce: Callable[..., Tensor], queries: int, keys: int) -> Tensor:
    """From [batch, heads, queries, keys] to [batch, blocks of queries, blocks of keys]."""
    flags = torch.stack([reduce(strip, dim=(1, 2)) for strip in flags.split(queries, dim=2)], dim=1)
    return flags if keys == 1 else torch.stack([reduce(block, dim=2) for block in flags.split(keys, dim=2)], dim=2)


def _grid_blocks(grid: Tensor, queries: int, keys: int, sizes: Sizes) -> Blocks:
    """From the kind of each block, for blocks of this many queries and keys."""
    tables = []
    for kind in FULL, PARTIAL, BIASED:
        row, edge = pad(grid == kind, (1, 1)).diff().nonzero().T  # a run's start and stop in turn
        tables.append(_run_regions(row[::2], edge[::2], edge[1::2], queries, keys, sizes))
    return Blocks(*tables)


def _run_regions(row: Tensor, start: Tensor, stop: Tensor, queries: int, keys: int, sizes: Sizes) -> Tensor:
    q_stop, k_stop = ((row + 1) * queries).clamp(max=sizes.queries), (stop * keys).clamp(max=sizes.keys)
    return regions.cropped(regions.rectangles(row * queries, q_stop, start * keys, k_stop))


@dataclass(frozen=True, eq=False)
class BlockLists:
    """A `BlockMask`'s lists, as runs of consecutive blocks."""

    sizes: Sizes
    block_size: tuple[int, int]
    runs: list[list[list[Tensor]]]  # by sequence and head: the full and the partial ones, as from `_listed_runs`

    @classmethod
    def of(cls, mask: BlockMask, sizes: Sizes) -> "BlockLists":
        (batch, heads), (queries, keys) = mask.kv_num_blocks.shape[:2], mask.BLOCK_SIZE
        is_one_block = queries >= sizes.queries and keys >= sizes.keys and tuple(mask.seq_lengths) == (1, 1)
        fits = is_one_block or tuple(mask.seq_lengths) == sizes[2:4]
        if batch not in (1, sizes.batch) or heads not in (1, sizes.heads) or not fits:
            shape = [batch, heads, *mask.seq_lengths]
            raise ValueError(f"A BlockMask of shape {shape} does not fit attention of {list(sizes[:4])}.")
        lists = [(mask.full_kv_num_blocks, mask.full_kv_indices), (mask.kv_num_blocks, mask.kv_indices)]
        tensors = [x for pair in lists for x in pair if x is not None]
        # An inference tensor counts no edits, so it is read each time.
        state = sizes, queries, keys, [(id(x), object() if x.is_inference() else x._version) for x in tensors]
        if _read_lists.get(mask.kv_indices, [None])[0] != state:
            runs = [[[_listed_runs(*pair, b, h) for pair in lists] for h in range(heads)] for b in range(batch)]
            alive = [x for x in tensors if x is not mask.kv_indices]  # so that their ids are not used again
            _read_lists[mask.kv_indices] = state, cls(sizes, (queries, keys), runs), alive
        return _read_lists[mask.kv_indices][1]

    @property
    def heads(self) -> int:
        return len(self.runs[0])

    @cached_property
    def fingerprint(self) -> str:
        return digest(str(self.block_size), *(x for sequence in self.runs for head in sequence for x in head))

    @cached_property
    def kinds(self) -> Tensor:
        """[batch, heads, blocks of queries, blocks of keys]: `FULL`, `PARTIAL`, or 0 for an empty block."""
        rows, columns = (-(-tokens // side) for tokens, side in zip(self.sizes[2:4], self.block_size, strict=True))
        changes = torch.zeros(len(self.runs), self.heads, rows, columns + 1, dtype=torch.int8, device="cpu")
        for grid, runs in zip(
            changes.flatten(0, 1), (head for sequence in self.runs for head in sequence), strict=True
        ):
            for kind, (row, start, stop) in zip((FULL, PARTIAL), runs, strict=True):
                grid[row, start] += kind
                grid[row, stop] -= kind
        return changes.cumsum(3, dtype=torch.int8)[..., :-1]

    def blocks(self) -> list[Blocks]:
        """A block is full if it is so for all heads."""
        if self.heads > 1:
            grids = torch.where((self.kinds == FULL).all(1), FULL, PARTIAL) * self.kinds.any(1)
            return [_grid_blocks(grid, *self.block_size, self.sizes) for grid in grids]
        return [
            Blocks(self._regions(full), self._regions(partial), regions.no_regions())
            for ((full, partial),) in self.runs
        ]

    def _regions(self, runs: Tensor) -> Tensor:
        return _run_regions(runs[0], runs[1], runs[2], *self.block_size, self.sizes)


def _listed_runs(counts: Tensor | None, indices: Tensor | None, b: int, h: int) -> Tensor:
    """[3, runs] on the host: the row, start and stop of each run of consecutive blocks in a list."""
    found = [torch.empty(3, 0, dtype=torch.int64, device="cpu")]
    if counts is None or indices is None:
        return found[0]
    step = 128  # rows, so that the temporaries stay in the cache
    for first in range(0, counts.shape[2], step):
        count = counts[b, h, first : first + step].long()
        if not (width := int(count.max())):
            continue
        listed = indices[b, h, first : first + step, :width]
        row, place = (listed[:, 1:] - listed[:, :-1]).sub_(1).nonzero().T  # a run ends at each
        jumps, (used,) = (row * width + place)[place + 1 < count[row]], count.nonzero().T
        starts = torch.cat([used * width, jumps + 1]).sort().values
        lasts = torch.cat([used * width + count[used] - 1, jumps]).sort().values
        row = starts // width
        found.append(torch.stack([first + row, listed[row, starts % width], listed[row, lasts % width] + 1]).cpu())
    return torch.cat(found, dim=1)
