"""cuDNN's fused attention, through torch: on Hopper and Blackwell, the fastest that needs no other package.

Before 9.15.1, cuDNN is wrong for sides that 128 does not divide. It also builds a graph for each new shape, which
takes about half a second. So it gets only the core of a tile, and FlashAttention (f) gets the edges. A sequence
length that recurs is worth graphs of its own. All other lengths share those of a few fixed squares:

    a length that recurs        any other length
    c c c c c c f               A A B B C C f
    c c c c c c f               A A B B C C f
    c c c c c c f               D D E E F F f
    c c c c c c f               D D E E F F f
    f f f f f f f               f f f f f f f
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import HALF_PRECISION, Kernel, Scoring, TileCall
from ringspan.kernels.dense import gpu_operands, needs_mask, pieces, shaped_like
from ringspan.kernels.flash import FlashKernel
from ringspan.kernels.varlen import VarlenCall
from ringspan.schedule.tiles import Tile, Tiles

_MULTIPLE = 128
_SIZES_PER_DOUBLING = 16  # so that cores recur from batch to batch, and lose at most 1/16 of a side
_SQUARES = 16384, 4096  # smaller ones would lose to launches and merges what cuDNN gains
_FOR_EDGES = FlashKernel()


class LengthHistory:
    """Tells the sequence lengths that recur, as those of a curriculum's stages do, from those that come by chance."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=32)
        self._recurring: set[int] = set()

    def recurs(self, length: int) -> bool:
        """Count one more batch. A length recurs for good once it has made up half of the last 32."""
        is_likely_fixed = not self._recent and length % _MULTIPLE == 0  # so that most jobs need not wait
        self._recent.append(length)
        if is_likely_fixed or self._recent.count(length) >= 16:
            self._recurring.add(length)
        return length in self._recurring


_history = LengthHistory()


class CudnnKernel(Kernel[TileCall | VarlenCall]):
    name = "cudnn"
    generations = (9, 10)

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return (
            q.dtype in HALF_PRECISION
            and max(q.shape[-1], v.shape[-1]) <= 128
            and not (scoring.softcap or scoring.dropout)
            and torch.backends.cuda.cudnn_sdp_enabled()
            and not torch.are_deterministic_algorithms_enabled()
        )

    def covers(self, all_tiles: Sequence[Tiles]) -> bool:
        """Only sequences of one document, with no window. Packed sequences have too many shapes."""
        if not all(len(tiles.table) <= 1 for tiles in all_tiles):
            return False
        found = [tile for tiles in all_tiles for tile in tiles]
        return not any(map(needs_mask, found)) and any(min(map(_core_side, _sides(tile))) for tile in found)

    def for_plan(self, length: int) -> "CudnnKernel":
        return self if _history.recurs(length) else _IN_SQUARES

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall | VarlenCall]:
        for part, is_core in (each for tile in tiles for each in self._parts(tile)):
            yield from [TileCall.of(part)] if is_core else _FOR_EDGES.calls(Tiles.of([part]), batch, device)

    def _parts(self, tile: Tile) -> Iterator[tuple[Tile, bool]]:
        """Parts that cover the tile, each with whether cuDNN gets it."""
        for piece in pieces(tile):
            cores, edges = _cut(piece, *map(_core_side, _sides(piece)))
            yield from ((core, True) for core in cores)
            yield from ((edge, False) for edge in edges)

    def forward(
        self, call: TileCall | VarlenCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        if isinstance(call, VarlenCall):
            return _FOR_EDGES.forward(call, q, k, v, scoring)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *gpu_operands(q, k, v), compute_log_sumexp=True, **_arguments(call.tile, scoring)
        )
        return shaped_like(out, v), lse.flatten(2).transpose(1, 2)

    def backward(
        self,
        call: TileCall | VarlenCall,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(call, VarlenCall):
            return _FOR_EDGES.backward(call, grad, q, k, v, out, lse, scoring)
        no_dropout = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *gpu_operands(grad, q, k, v, out),
            lse.transpose(1, 2).clone(memory_format=torch.contiguous_format)[..., None],  # a slice may be unaligned
            philox_seed=no_dropout,
            philox_offset=no_dropout,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[1],
            max_k=k.shape[1],
            **_arguments(call.tile, scoring),
        )
        return shaped_like(dq, q), shaped_like(dk, k), shaped_like(dv, v)


class _CudnnInSquares(CudnnKernel):
    def _parts(self, tile: Tile) -> Iterator[tuple[Tile, bool]]:
        """The largest squares that fit, and then smaller ones in the edges that those leave."""
        all_pieces = list(pieces(tile))
        if not any(map(_largest_square, all_pieces)):
            yield tile, False
            return
        for piece in all_pieces:
            if not (side := _largest_square(piece)):
                yield piece, False
                continue
            (core,), edges = _cut(piece, *(count // side * side for count in _sides(piece)))
            yield from ((square, True) for square in core.split(side, side))
            yield from (part for edge in edges for part in self._parts(edge))


_IN_SQUARES = _CudnnInSquares()


def _largest_square(piece: Tile) -> int:
    return 0 if needs_mask(piece) else next((side for side in _SQUARES if side <= min(_sides(piece))), 0)


def _cut(piece: Tile, queries: int, keys: int) -> tuple[list[Tile], list[Tile]]:
    """The core of this size at the top left, if there is one, and the edges beside and below it."""
    if needs_mask(piece) or not (queries and keys):
        return [], [piece]
    q_cut, k_cut = piece.q_start + queries, piece.k_start + keys
    edges = *piece.crop(0, q_cut, k_cut, piece.k_stop), *piece.crop(q_cut, piece.q_stop, 0, piece.k_stop)
    return list(piece.crop(0, q_cut, 0, k_cut)), list(edges)


def _sides(tile: Tile) -> tuple[int, int]:
    return tile.query_count, tile.key_count


def _core_side(side: int) -> int:
    if side % _MULTIPLE == 0:
        return side
    unit = max(_MULTIPLE, 2 ** (side.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return side // unit * unit


def _arguments(tile: Tile, scoring: Scoring) -> dict[str, Any]:
    return {"attn_bias": None, "dropout_p": 0.0, "is_causal": tile.cuts_high, "scale": scoring.scale}
