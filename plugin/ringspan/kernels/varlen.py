"""What all FlashAttention kernels share: a ring step's tiles, packed into variable-length calls."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.base import HALF_PRECISION, Call, Kernel, Scoring, widen
from ringspan.schedule.ranges import Ranges, to_device
from ringspan.schedule.tiles import Tiles

Window = tuple[int, int]  # keys seen left and right of the bottom-right diagonal
NO_LIMIT = -1
FULL: Window = (NO_LIMIT, NO_LIMIT)
CAUSAL: Window = (NO_LIMIT, 0)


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
    """Subclasses get flat tensors of one head dim: [batch x tokens, heads, dim], lse [heads, batch x tokens]."""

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
        return out.unflatten(0, q.shape[:2])[..., : v.shape[-1]], lse.T.unflatten(0, q.shape[:2])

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
        dq, dk, dv = (dx.unflatten(0, x.shape[:2])[..., : x.shape[-1]] for dx, x in zip(grads, (q, k, v), strict=True))
        return dq, dk, dv


def _flat(*tensors: Tensor) -> list[Tensor]:
    flat = (x.flatten(0, 1) for x in widen(*tensors, multiple=8))
    return [x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in flat]


def _is_aligned(x: Tensor) -> bool:
    """The kernels load 16 bytes at a time, and do not check. K beside an odd-sized V is not aligned."""
    return not any(offset % 8 for offset in (x.storage_offset(), *x.stride()[:-1]))


def _calls(tiles: Tiles, batch: int, device: torch.device) -> Iterator[VarlenCall]:
    """One call for each kind of window: just one under a causal or bidirectional mask."""
    q_start, q_stop, k_start, k_stop, _, _ = tiles.table.T
    ranges = torch.stack([q_start, k_start, q_stop - q_start, k_stop - k_start])
    groups = _tiles_by_window(tiles)
    for window, group in groups.items():
        starts, sizes = (ranges if len(groups) == 1 else ranges[:, group]).chunk(2)  # each [queries and keys, tiles]
        queries, keys = (side.on(device) for side in map(Ranges, starts, sizes))
        edges = pad(sizes.repeat(1, batch).cumsum(1, dtype=torch.int32), (1, 0))
        cu_queries, cu_keys = (to_device(side, device) for side in edges)
        max_queries, max_keys = sizes.amax(1).tolist()
        max_queries = max(max_queries, 2)  # 1 selects a decoding path that reshapes the heads
        yield VarlenCall(queries, keys, window, cu_queries, cu_keys, max_queries, max_keys, tiles.leaves_room)


def _tiles_by_window(tiles: Tiles) -> dict[Window, list[int]]:
    """Each tile's band, as FlashAttention states it: counted from the diagonal through the bottom right corner."""
    q_start, q_stop, k_start, k_stop, low, high = tiles.table.T
    q_sizes, k_sizes, diagonal = q_stop - q_start, k_stop - k_start, k_stop - q_stop
    left, right = diagonal - low, high - diagonal
    left = torch.where(left < k_sizes - 1, left, NO_LIMIT)  # a side that cuts nothing off is no limit
    right = torch.where(right < q_sizes - 1, right, NO_LIMIT)
    groups: dict[Window, list[int]] = defaultdict(list)
    for tile, window in enumerate(zip(left.tolist(), right.tolist(), strict=True)):
        groups[window].append(tile)
    if CAUSAL in groups and FULL in groups and q_sizes[groups[FULL]].max() == 1:
        groups[CAUSAL] = sorted(groups[CAUSAL] + groups.pop(FULL))  # a lone query sees all either way
    return groups
