"""From a caller's mask, in any of its forms, to a `Mask` over the tokens of all sequences, laid end to end.

    mask_mod   ------------------------------+
    BlockMask  --+--> partial blocks ---> classify --+--> regular and irregular regions --> Mask
    tensor     --+--> full blocks -------------------+

Reading a mask is cheap, and gives a fingerprint. `AnyMask.build` does the work, once for each cached plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ringspan.schedule import regions
from ringspan.schedule.bounds import QUERIES, Bounds
from ringspan.schedule.classify import classify
from ringspan.schedule.mask import Mask
from ringspan.schedule.traced import Mod, TracedMod, digest, unexpanded

MaskArgument = Mod | BlockMask | Tensor
BLOCK = 128  # tokens on each side of the smallest region that is classified, as in FlexAttention
_FEW_GAPS = 64  # in a key-padding mask. With more, and more than one in a block, kernels read the mask.
_FULL, _PARTIAL, _BIASED = 1, 2, 3
_read_lists = WeakIdKeyDictionary()  # by a BlockMask's indices, which are too large to read for each layer


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int  # in one sequence
    keys: int
    shares_keys: bool = False  # one sequence of keys serves the whole batch


class _Blocks(NamedTuple):
    """One sequence's regions, as far as the mask's own form tells them apart."""

    full: Tensor
    partial: Tensor  # the mask_mod decides
    biased: Tensor


@dataclass(frozen=True, eq=False)
class AnyMask:
    sizes: Sizes
    mod: TracedMod | None  # what kernels read in irregular regions
    blocks: Callable[[], Sequence[_Blocks]] | None = None  # for each sequence, or one for all
    blocks_fingerprint: str = ""
    add_bias: Mod | None = None  # a score_mod for the irregular regions of an additive mask

    @classmethod
    def read(cls, mask: MaskArgument | None, sizes: Sizes, device: torch.device) -> "AnyMask":
        """From None, a `mask_mod`, a `BlockMask`, or a boolean or additive tensor."""
        if mask is None:
            return cls(sizes, None)
        if isinstance(mask, Tensor):
            return _from_tensor(mask, sizes)
        if isinstance(mask, BlockMask):
            return _from_block_mask(mask, sizes, device)
        if not callable(mask):
            raise ValueError(f"mask must be a mask_mod, a BlockMask or a tensor, not {mask!r}.")
        return cls(sizes, TracedMod.of(mask, device))

    @cached_property
    def fingerprint(self) -> str:
        return f"{self.sizes} {self.mod and self.mod.fingerprint()} {self.blocks_fingerprint}"

    @torch.no_grad()
    def build(self, limits: Tensor, is_all_irregular: bool = False) -> Mask:
        """Inside `limits`, such as those of `documents`. A score_mod needs every region to be irregular."""
        sizes, mod = self.sizes, self.mod and self.mod.with_tensors(Tensor.cpu)
        none = regions.no_regions()
        blocks = self.blocks() if self.blocks else [_Blocks(none, limits, none) if mod else _Blocks(limits, none, none)]
        differ = len(blocks) > 1 or (mod is not None and mod.reads(0))
        found = [self._regions(mod, blocks[b % len(blocks)], limits, b) for b in range(sizes.batch if differ else 1)]
        if is_all_irregular:
            found = [(none, regions.joined(torch.cat(both))) for both in found]
        key_stride = 0 if sizes.shares_keys else sizes.keys
        regular, irregular = (
            torch.cat(
                [regions.shifted(each[b % len(each)], b * sizes.queries, b * key_stride) for b in range(sizes.batch)]
            )
            for each in zip(*found, strict=True)
        )
        return regions.as_mask(regular, irregular, sizes.batch * sizes.queries)

    def _regions(self, mod: TracedMod | None, blocks: _Blocks, limits: Tensor, sequence: int) -> tuple[Tensor, Tensor]:
        edges, bounds = [table[:, :2].flatten() for table in (*blocks, limits)], None
        heads = self.sizes.heads if mod and mod.reads(1) else 1
        if mod and len(blocks.partial):
            bounds = Bounds(mod, sequence, heads, self.sizes.queries, self.sizes.keys, BLOCK)
            edges.append(bounds.edges[QUERIES])
        cuts = torch.cat(edges).unique()
        regular, undecided, irregular = (regions.clipped(regions.in_strips(x, cuts), limits) for x in blocks)
        if mod and bounds:
            more = classify(mod, bounds, undecided, sequence, heads)
            regular, irregular = map(torch.cat, zip((regular, irregular), more, strict=True))
        return regions.joined(regular), regions.joined(irregular)


def documents(lengths: Sequence[int], causal: bool, window: int | None = None) -> Tensor:
    """Limits that keep documents apart."""
    reach = regions.NO_DIAGONAL if window is None else min(window - 1, regions.NO_DIAGONAL)
    sizes = torch.tensor([length for length in lengths if length], device="cpu")
    limits = regions.rectangles(*[sizes.cumsum(0) - sizes, sizes.cumsum(0)] * 2)
    limits[:, 4], limits[:, 5] = -reach, 0 if causal else reach
    return limits


def all_pairs(sizes: Sizes, causal: bool) -> Tensor:
    """Limits for one document. As in SDPA, a causal mask starts at the top left."""
    far = regions.NO_DIAGONAL
    return torch.tensor([[0, sizes.queries, 0, sizes.keys, -far, 0 if causal else far]], device="cpu")


def _from_tensor(mask: Tensor, sizes: Sizes) -> AnyMask:
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, sizes[:4], strict=True)):
        raise ValueError(f"A mask of shape {list(mask.shape)} does not broadcast to {list(sizes[:4])}.")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"A mask must be boolean or of a floating dtype, not {mask.dtype}.")
    mask = unexpanded(mask.view(shape))
    if mask.dtype == torch.bool:
        return AnyMask(sizes, TracedMod.of(_reader(mask), mask.device), partial(_tensor_blocks, mask, None, sizes), "-")

    # The dtype's lowest number hides a key, unless the query has no other key: SDPA then averages over them.
    values, lowest = mask.detach(), max(torch.finfo(mask.dtype).min, -1e30)
    top = values.amax(3, keepdim=True)
    shown = ~((values == -torch.inf) | ((values <= lowest) & (top > lowest / 2)))
    biased = shown if mask.requires_grad else shown & (values != 0)
    read = AnyMask(sizes, TracedMod.of(_reader(shown), mask.device), partial(_tensor_blocks, shown, biased, sizes))
    if not biased.any():
        return replace(read, blocks_fingerprint="-")
    bias_at = _reader(mask)

    def add_bias(score: Tensor, *pair: Tensor) -> Tensor:
        return score + bias_at(*pair)

    return replace(read, blocks_fingerprint=digest("", biased), add_bias=add_bias)


def _reader(table: Tensor) -> Mod:
    """`table[b, h, q, kv]`, which reads no argument along which the table broadcasts."""
    axes = [axis for axis in range(4) if table.shape[axis] > 1]
    return lambda *pair: table.squeeze()[tuple(pair[axis] for axis in axes)]


def _tensor_blocks(shown: Tensor, biased: Tensor | None, sizes: Sizes) -> list[_Blocks]:
    def kinds(queries: int, keys: int) -> Tensor:
        is_seen, is_full = (_pooled(shown, side, queries, keys) for side in (Tensor.any, Tensor.all))
        grid = torch.where(is_full, _FULL, _PARTIAL) * is_seen
        return (grid if biased is None else grid.masked_fill(_pooled(biased, Tensor.any, queries, keys), _BIASED)).cpu()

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


def _grid_blocks(grid: Tensor, queries: int, keys: int, sizes: Sizes) -> _Blocks:
    """From the kind of each block, for blocks of this many queries and keys."""
    tables = []
    for kind in _FULL, _PARTIAL, _BIASED:
        row, edge = pad(grid == kind, (1, 1)).diff().nonzero().T  # a run's start and stop in turn
        tables.append(_run_regions(row[::2], edge[::2], edge[1::2], queries, keys, sizes))
    return _Blocks(*tables)


def _run_regions(row: Tensor, start: Tensor, stop: Tensor, queries: int, keys: int, sizes: Sizes) -> Tensor:
    q_stop, k_stop = ((row + 1) * queries).clamp(max=sizes.queries), (stop * keys).clamp(max=sizes.keys)
    return regions.cropped(regions.rectangles(row * queries, q_stop, start * keys, k_stop))


def _from_block_mask(mask: BlockMask, sizes: Sizes, device: torch.device) -> AnyMask:
    """As in FlexAttention's kernels, the lists say which blocks are empty or full, and the mask_mod rules the rest."""
    (batch, heads), (queries, keys) = mask.kv_num_blocks.shape[:2], mask.BLOCK_SIZE
    is_one_block = queries >= sizes.queries and keys >= sizes.keys and tuple(mask.seq_lengths) == (1, 1)
    fits = is_one_block or tuple(mask.seq_lengths) == sizes[2:4]
    if batch not in (1, sizes.batch) or heads not in (1, sizes.heads) or not fits:
        raise ValueError(f"A BlockMask of shape {[batch, heads, *mask.seq_lengths]} does not fit {list(sizes[:4])}.")
    lists = [(mask.full_kv_num_blocks, mask.full_kv_indices), (mask.kv_num_blocks, mask.kv_indices)]
    tensors = [x for pair in lists for x in pair if x is not None]
    state = sizes, queries, keys, [(id(x), 0 if x.is_inference() else x._version) for x in tensors]
    if _read_lists.get(mask.kv_indices, [None])[0] != state:
        runs = [[[_listed_runs(*pair, b, h) for pair in lists] for h in range(heads)] for b in range(batch)]
        fingerprint = digest(f"{queries} {keys}", *(x for sequence in runs for head in sequence for x in head))
        _read_lists[mask.kv_indices] = state, runs, fingerprint
    _, runs, fingerprint = _read_lists[mask.kv_indices]

    def blocks(sequence: list[list[Tensor]]) -> _Blocks:
        full, undecided = (_run_regions(row, start, stop, queries, keys, sizes) for row, start, stop in sequence[0])
        return _Blocks(full, undecided, regions.no_regions())

    if heads == 1:
        return AnyMask(sizes, TracedMod.of(mask.mask_mod, device), lambda: list(map(blocks, runs)), fingerprint)

    # Heads share their tiles, so in an irregular one each head must also look its block up.
    kinds = torch.zeros(batch, heads, -(-sizes.queries // queries), -(-sizes.keys // keys) + 1, dtype=torch.int8)
    for b, h, kind in ((b, h, kind) for b in range(batch) for h in range(heads) for kind in (_FULL, _PARTIAL)):
        row, start, stop = runs[b][h][kind - _FULL]
        kinds[b, h, row, start] += kind
        kinds[b, h, row, stop] -= kind
    kinds = kinds.cumsum(3, dtype=torch.int8)[..., :-1]
    kind_at = _reader(kinds.to(device))

    def listed(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kind = kind_at(b, h, q // queries, kv // keys)
        return (kind == _FULL) | ((kind == _PARTIAL) & mask.mask_mod(b, h, q, kv))

    grids = torch.where((kinds == _FULL).all(1), _FULL, _PARTIAL) * kinds.any(1)
    return AnyMask(
        sizes, TracedMod.of(listed, device), lambda: [_grid_blocks(x, queries, keys, sizes) for x in grids], fingerprint
    )


def _listed_runs(counts: Tensor | None, indices: Tensor | None, b: int, h: int) -> Tensor:
    """[3, runs] on the host: the row, start and stop of each run of consecutive blocks in a BlockMask's list."""
    found = [torch.empty(3, 0, dtype=torch.int64, device="cpu")]
    if counts is None or indices is None:
        return found[0]
    step = 128  # rows, so that the temporaries stay in the cache
    for first in range(0, counts.shape[2], step):
        count = counts[b, h, first : first + step].long()
        listed = indices[b, h, first : first + step, : int(count.max())]
        row, place = (listed[:, 1:] - listed[:, :-1]).sub_(1).nonzero().T
        row, place = row[place + 1 < count[row]], place[place + 1 < count[row]]
        (used,) = count.nonzero().T
        width = listed.shape[1]
        starts, lasts = (
            torch.cat(both).sort().values
            for both in ([used * width, row * width + place + 1], [used * width + count[used] - 1, row * width + place])
        )
        if width:
            row = starts // width
            found.append(torch.stack([first + row, listed[row, starts % width], listed[row, lasts % width] + 1]).cpu())
    return torch.cat(found, dim=1)
