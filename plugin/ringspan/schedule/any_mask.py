"""From a caller's mask, in any of its forms, to a `Mask` over the tokens of all sequences, laid end to end.

    mask_mod   ------------------------------+
    BlockMask  --+--> partial blocks ---> classify --+--> regular and irregular regions --> Mask
    tensor     --+--> full blocks -------------------+

Reading a mask is cheap, and gives a fingerprint. `AnyMask.build` does the work, once for each cached plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from ringspan.schedule import regions
from ringspan.schedule.blocks import BLOCK, FULL, PARTIAL, BlockLists, Blocks, Sizes, tensor_blocks
from ringspan.schedule.bounds import QUERIES, Bounds
from ringspan.schedule.classify import classify
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import to_device
from ringspan.schedule.traced import Mod, TracedMod, digest, unexpanded

MaskArgument = Mod | BlockMask | Tensor


@dataclass(frozen=True, eq=False)
class AnyMask:
    sizes: Sizes
    limits: Tensor  # regions outside which nothing is seen, as from `documents`
    mod: TracedMod | None  # what kernels read in irregular regions
    blocks: Callable[[], Sequence[Blocks]] | None = None  # for each sequence, or one for all
    blocks_fingerprint: str = ""
    add_bias: Mod | None = None  # a score_mod for the irregular regions of an additive mask

    @classmethod
    def read(cls, mask: MaskArgument | None, sizes: Sizes, limits: Tensor, device: torch.device) -> "AnyMask":
        if mask is None:
            return cls(sizes, limits, None)
        if isinstance(mask, Tensor):
            return _from_tensor(mask, sizes, limits)
        if isinstance(mask, BlockMask):
            return _from_block_mask(mask, sizes, limits, device)
        if not callable(mask):
            raise ValueError(f"mask must be a mask_mod, a BlockMask or a tensor, not {mask!r}.")
        return cls(sizes, limits, TracedMod.of(mask, device))

    @cached_property
    def fingerprint(self) -> str:
        return digest(f"{self.sizes} {self.mod and self.mod.fingerprint()} {self.blocks_fingerprint}", self.limits)

    @torch.no_grad()
    def build(self, is_all_irregular: bool = False) -> Mask:
        """A score_mod needs every region to be irregular."""
        sizes, limits, mod = self.sizes, self.limits, self.mod and self.mod.with_tensors(Tensor.cpu)
        none = regions.no_regions()
        blocks = self.blocks() if self.blocks else [Blocks(none, limits, none) if mod else Blocks(limits, none, none)]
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

    def _regions(self, mod: TracedMod | None, blocks: Blocks, limits: Tensor, sequence: int) -> tuple[Tensor, Tensor]:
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


def _from_tensor(mask: Tensor, sizes: Sizes, limits: Tensor) -> AnyMask:
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, sizes[:4], strict=True)):
        raise ValueError(f"A mask of shape {list(mask.shape)} does not broadcast to {list(sizes[:4])}.")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"A mask must be boolean or of a floating dtype, not {mask.dtype}.")
    mask = unexpanded(mask.view(shape))
    if mask.dtype == torch.bool:
        mod = TracedMod.of(_reader(mask), mask.device)
        return AnyMask(sizes, limits, mod, partial(tensor_blocks, mask, None, sizes), "tensor")

    values = mask.detach()
    floor = _hiding_floor(values, sizes, limits)
    value_at, floor_at, bias_at = _reader(values), _reader(floor), _reader(mask)

    def flags() -> tuple[Tensor, Tensor]:
        shown = ~(values <= floor)
        return shown, shown if mask.requires_grad else shown & (values != 0)

    def add_bias(score: Tensor, *pair: Tensor) -> Tensor:
        return score + bias_at(*pair)

    mod = TracedMod.of(lambda *pair: ~(value_at(*pair) <= floor_at(*pair)), mask.device)
    blocks, has_bias = lambda: tensor_blocks(*flags(), sizes), bool(flags()[1].any())
    return AnyMask(sizes, limits, mod, blocks, f"tensor {mask.requires_grad}", add_bias if has_bias else None)


def _hiding_floor(mask: Tensor, sizes: Sizes, limits: Tensor) -> Tensor:
    """For each query of an additive mask, the number at and below which a key is hidden.

    That is the dtype's lowest, unless the query has no better key. Softmax then averages, so only -inf hides.
    """
    lowest = max(torch.finfo(mask.dtype).min, -1e30)
    is_better = mask > lowest / 2
    if mask.shape[3] == 1 or limits.equal(all_pairs(sizes, causal=False)):
        has_better = is_better.any(3, keepdim=True)
    else:
        queries = torch.arange(sizes.queries, device="cpu")
        edges = to_device(torch.stack(regions.as_mask(limits, limits[:0], sizes.queries).at(queries), 1), mask.device)
        before = pad(is_better.cumsum(3, dtype=torch.int32), (1, 0)).expand(-1, -1, sizes.queries, -1)
        has_better = before.gather(3, edges.expand(*mask.shape[:2], -1, -1)).diff() > 0
        has_better = has_better.all(2, keepdim=True) if mask.shape[2] == 1 else has_better
    return mask.new_full(has_better.shape, lowest).masked_fill_(~has_better, -torch.inf)


def _reader(table: Tensor) -> Mod:
    """`table[b, h, q, kv]`, which reads no argument along which the table broadcasts."""
    axes = [axis for axis in range(4) if table.shape[axis] > 1]
    return lambda *pair: table.squeeze()[tuple(pair[axis] for axis in axes)]


def _from_block_mask(mask: BlockMask, sizes: Sizes, limits: Tensor, device: torch.device) -> AnyMask:
    """As in FlexAttention's kernels, the lists say which blocks are empty or full, and the mask_mod rules the rest."""
    lists, (queries, keys) = BlockLists.of(mask, sizes), mask.BLOCK_SIZE
    if lists.heads == 1:
        return AnyMask(sizes, limits, TracedMod.of(mask.mask_mod, device), lists.blocks, lists.fingerprint)
    # Heads share their tiles, so in an irregular one each head must also look its block up.
    kind_at = _reader(to_device(lists.kinds, device))

    def listed(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kind = kind_at(b, h, q // queries, kv // keys)
        return (kind == FULL) | ((kind == PARTIAL) & mask.mask_mod(b, h, q, kv))

    return AnyMask(sizes, limits, TracedMod.of(listed, device), lists.blocks, lists.fingerprint)
