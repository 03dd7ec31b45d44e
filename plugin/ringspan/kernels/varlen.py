"""Packing a stage's tiles into variable-length calls, in FlashAttention's conventions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.engine.rows import Rows, to_device
from ringspan.engine.tiles import Tile, Tiles
from ringspan.kernels.base import Call

Window = tuple[int | None, int | None]  # keys seen left and right of the bottom-right diagonal; None: all
FULL: Window = (None, None)
CAUSAL: Window = (None, 0)


@dataclass(frozen=True, eq=False)
class VarlenCall(Call):
    window: Window
    cu_queries: Tensor  # int32 [batch x tiles + 1], over tensors flattened to [batch x rows, ...]
    cu_keys: Tensor
    max_queries: int
    max_keys: int


def varlen_calls(tiles: Tiles, batch: int, device: torch.device) -> Iterator[VarlenCall]:
    """One call for each kind of window: just one for a causal or bidirectional stage."""
    groups: dict[Window, list[Tile]] = defaultdict(list)
    for tile in tiles:
        groups[_window(tile)].append(tile)
    if CAUSAL in groups and all(tile.q_stop - tile.q_start == 1 for tile in groups.get(FULL, ())):
        groups[CAUSAL] = sorted(groups[CAUSAL] + groups.pop(FULL, []))  # a lone query sees all either way

    for window, group in groups.items():
        q_start, q_stop, k_start, k_stop, _, _ = torch.tensor(group, device="cpu").T
        queries, keys = Rows(q_start, q_stop - q_start), Rows(k_start, k_stop - k_start)
        cu_queries, cu_keys = (
            to_device(pad(rows.sizes.repeat(batch).cumsum(0), (1, 0)).int(), device) for rows in (queries, keys)
        )
        max_queries, max_keys = int(queries.sizes.max()), int(keys.sizes.max())
        yield VarlenCall(queries.on(device), keys.on(device), window, cu_queries, cu_keys, max_queries, max_keys)


def _window(tile: Tile) -> Window:
    diagonal = tile.k_stop - tile.q_stop
    return diagonal - tile.low if tile.cuts_low else None, tile.high - diagonal if tile.cuts_high else None
