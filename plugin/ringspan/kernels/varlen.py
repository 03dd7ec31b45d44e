"""What all FlashAttention kernels share: a ring step's tiles, packed into variable-length calls."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor

from ringspan.kernels.base import HALF_PRECISION, Call, Kernel, Scoring, narrow, widen
from ringspan.schedule.ranges import Ranges, Selection, as_slice, to_device
from ringspan.schedule.tiles import Tile, Tiles

Window = tuple[int, int]  # keys seen left and right of the bottom-right diagonal
NO_LIMIT = -1
FULL: Window = (NO_LIMIT, NO_LIMIT)
CAUSAL: Window = (NO_LIMIT, 0)
_ENOUGH_QUERIES = 2048  # to fill a GPU, with a few dozen heads
_FEW_STRETCHES = 3  # gathering the operands, and scattering the results, takes as many launches as this many calls
_Group = tuple[Window, list[Tile]]  # what one call gets


@dataclass(frozen=True, eq=False)
class VarlenCall(Call):
    """A launch for many tiles, laid end to end. The library takes each tile as a sequence of its own."""

    window: Window
    cu_queries: Tensor  # int32 [batch x tiles + 1], over tensors flattened to [batch x tokens, ...]
    cu_keys: Tensor
    max_queries: int
    max_keys: int
    leaves_room: bool  # for transfers, as its tiles ask


class VarlenKernel(Kernel[VarlenCall]):
    """Subclasses get flat tensors of one head dim: [batch x tokens, heads, dim], lse [heads, batch x tokens].

    The inherited `supports` accepts a softcap, and bf16 or fp16 up to a head dim of 256. `flash.py` is a short example.
    """

    @abstractmethod
    def flat_forward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        """From q, k and v, a sequence that starts with out and lse."""

    @abstractmethod
    def flat_backward(self, call: VarlenCall, operands: list[Tensor], scoring: Scoring) -> Sequence[Tensor]:
        """dQ, dK and dV from grad, q, k, v, out and lse."""

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return q.dtype in HALF_PRECISION and max(q.shape[-1], v.shape[-1]) <= 256 and not scoring.dropout

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> list[VarlenCall]:
        return list(_calls(tiles, batch, device))

    def forward(self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.flat_forward(call, _flat(q, k, v), scoring)
        return narrow(out.unflatten(0, q.shape[:2]), v), lse.T.unflatten(0, q.shape[:2])

    def backward(
        self,
        call: VarlenCall,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = self.flat_backward(call, [*_flat(grad, q, k, v, out), lse.flatten(0, 1).T.contiguous()], scoring)
        dq, dk, dv = (narrow(dx.unflatten(0, x.shape[:2]), x) for dx, x in zip(grads, (q, k, v), strict=True))
        return dq, dk, dv


def _flat(*tensors: Tensor) -> list[Tensor]:
    flat = (x.flatten(0, 1) for x in widen(*tensors, multiple=8))
    return [x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in flat]


def _is_aligned(x: Tensor) -> bool:
    """Whether x is aligned for 16-byte loads, which the kernels assume. K beside an odd-sized V is not."""
    return not any(offset % 8 for offset in (x.storage_offset(), *x.stride()[:-1]))


def _calls(tiles: Tiles, batch: int, device: torch.device) -> Iterator[VarlenCall]:
    for window, group in _groups_that_copy_little(_stretches(_joined(tiles))):
        queries, cu_queries, max_queries = _side([(tile.q_start, tile.query_count) for tile in group], batch, device)
        keys, cu_keys, max_keys = _side([(tile.k_start, tile.key_count) for tile in group], batch, device)
        max_queries = max(max_queries, 2)  # 1 selects a decoding path that reshapes the heads
        if window[0] != NO_LIMIT and window[1] == NO_LIMIT:
            # FlashAttention 2 then ends the window `max_keys` to the right, which must not cut off a key.
            max_keys = max(max_keys, max_queries)
        yield VarlenCall(queries, keys, window, cu_queries, cu_keys, max_queries, max_keys, tiles.leaves_room)


def _side(ranges: list[tuple[int, int]], batch: int, device: torch.device) -> tuple[Selection, Tensor, int]:
    """From the starts and sizes of the tiles' queries or keys: their selection, cumulative sizes and largest size."""
    sizes = [size for _, size in ranges]
    selection = as_slice(ranges) or Ranges(*torch.tensor(ranges, device="cpu").T).expanded(device)
    edges = torch.tensor([0, *accumulate(sizes * batch)], dtype=torch.int32, device="cpu")
    return selection, to_device(edges, device), max(sizes)


def _joined(tiles: Tiles) -> list[Tile]:
    """Join a document's causal tile with the windowed one after it, which FlashAttention takes as one.

    As two tiles they would share keys, which a call would have to gather.
    """
    joined: list[Tile] = []
    for tile in tiles:
        if joined and (both := _as_one(joined[-1], tile)):
            joined[-1] = both
        else:
            joined.append(tile)
    return joined


def _as_one(first: Tile, second: Tile) -> Tile | None:
    """Both tiles as one, if `second` continues `first` where its sliding window begins to drop keys."""
    loses_one_key = second.k_start == second.q_start + second.low == first.k_start + 1
    if first.q_stop != second.q_start or not loses_one_key:
        return None
    both = second._replace(q_start=first.q_start, k_start=first.k_start)
    if _fits(first, CAUSAL) and first.k_stop - first.q_stop == second.high == second.k_stop - second.q_stop:
        return both
    is_flat = _window_of(first) == FULL and not second.cuts_high and first.k_stop == second.k_stop
    return both._replace(high=first.high) if is_flat else None


def _stretches(tiles: list[Tile]) -> list[_Group]:
    """Tiles that follow each other without a gap, and have a window in common. A call on them copies nothing."""
    stretches: list[_Group] = []
    for tile in tiles:
        window, members = stretches[-1] if stretches else (FULL, [])
        touches = members and (tile.q_start, tile.k_start) == (members[-1].q_stop, members[-1].k_stop)
        if touches and _fits(tile, window):
            members.append(tile)
        elif touches and all(_fits(member, _window_of(tile)) for member in members):
            stretches[-1] = _window_of(tile), [*members, tile]
        else:
            stretches.append((_window_of(tile), [tile]))
    return stretches


def _window_of(tile: Tile) -> Window:
    """The tile's band, as FlashAttention states it: counted from the diagonal through the bottom right corner."""
    diagonal = tile.k_stop - tile.q_stop
    return diagonal - tile.low if tile.cuts_low else NO_LIMIT, tile.high - diagonal if tile.cuts_high else NO_LIMIT


def _fits(tile: Tile, window: Window) -> bool:
    """Whether `window` gives this tile. A causal tile or a lone query takes any that reaches all its keys."""
    own, (left, right) = _window_of(tile), window
    is_causal = own == CAUSAL or tile.query_count == 1
    return own == window or (is_causal and right == 0 and (left == NO_LIMIT or left >= tile.key_count - 1))


def _groups_that_copy_little(stretches: list[_Group]) -> Iterator[_Group]:
    """Group tiles into calls. Many short runs are gathered into one, which is cheaper than a launch each."""
    short: dict[Window, list[list[Tile]]] = defaultdict(list)
    for window, tiles in stretches:
        if tiles[-1].q_stop - tiles[0].q_start >= _ENOUGH_QUERIES:
            yield window, tiles
        else:
            short[window].append(tiles)
    for window, groups in short.items():
        gathers = len(groups) > _FEW_STRETCHES
        yield from ((window, tiles) for tiles in (_with_few_repeated_keys([*chain(*groups)]) if gathers else groups))


def _with_few_repeated_keys(tiles: list[Tile]) -> Iterator[list[Tile]]:
    """Group tiles so that a call copies at most twice the block's keys, even if many tiles share a prefix."""
    room = 2 * max((tile.k_stop for tile in tiles), default=0)
    group: list[Tile] = []
    copied = 0
    for tile in tiles:
        if copied + tile.key_count > room:
            yield group
            group, copied = [], 0
        group.append(tile)
        copied += tile.key_count
    if group:
        yield group
