"""Attention with a bias that depends on the query, and on how far back the key is, up to some `extent`.

No fused kernel takes such a bias. But most keys are further back and have none, so they go to the usual kernel:

    extent 2     n . . . . .
                 n n . . . .      n  near: in plain torch, with the bias
                 f n n . . .      f  far: on the fastest kernel
                 f f n n . .
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels import tiled
from ringspan.kernels.base import MOST_VALUES, Call, Kernel, PositionBias, Scoring, TileCall
from ringspan.schedule.ranges import to_device
from ringspan.schedule.tiles import Tile, Tiles


@dataclass(frozen=True, eq=False)
class _NearCall(TileCall):
    query_places: Tensor
    key_places: Tensor

    @property
    def distances(self) -> Tensor:
        return self.query_places[:, None] - self.key_places


@dataclass(eq=False)
class BiasedKernel(Kernel[Any]):
    """For causal masks. The places are on the host, and the keys' are those of all blocks, one after the other."""

    far: Kernel[Any]
    bias: PositionBias
    query_places: Tensor
    key_places: Tensor

    def __post_init__(self) -> None:
        self.name = f"{self.far.name} with a bias over {self.bias.extent} keys"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    def for_block(self, keys_before: int) -> "BiasedKernel":
        return replace(self, key_places=self.key_places[keys_before:])

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[Call]:
        near: list[Tile] = []
        far: list[Tile] = []
        for tile in tiles:
            self._sort_out(tile, near, far)
        for part in Tiles.of(far, tiles.leaves_room).at_most(MOST_VALUES) if far else ():
            yield from self.far.calls(part, batch, device)
        for call in tiled.TiledKernel().calls(Tiles.of(near), batch, device):
            places = self.query_places[call.queries], self.key_places[call.keys]
            yield _NearCall(call.queries, call.keys, call.tile, *(to_device(x, device) for x in places))

    def _sort_out(self, tile: Tile, near: list[Tile], far: list[Tile]) -> None:
        """Cut a tile into `near` and `far` parts. Positions rise strictly, so near pairs lie along its edge."""
        extent, (q_start, q_stop, k_start, k_stop, low, high) = self.bias.extent, tile
        key_places = self.key_places[k_start:k_stop]
        if self.query_places[q_start] - key_places.max() >= extent:
            far.append(tile)
        elif falls := ((key_places.diff() < 0).nonzero()[:, 0] + k_start + 1).tolist():  # two ranks' blocks, joined
            for start, stop in pairwise([k_start, *falls, k_stop]):
                for part in tile.crop(q_start, q_stop, start, stop):
                    self._sort_out(part, near, far)
        elif tile.cuts_high:
            near += tile._replace(low=max(low, high - extent + 1)).crop(*tile[:4])
            far += tile._replace(high=high - extent).crop(*tile[:4]) if low <= high - extent else ()
        else:
            q_cut, k_cut = q_start + extent, k_stop - extent
            near += tile.crop(q_start, q_cut, k_cut, k_stop)
            far += *tile.crop(q_start, q_cut, k_start, k_cut), *tile.crop(q_cut, q_stop, k_start, k_stop)

    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        q, features, sinks = self.bias.split(q)
        if not isinstance(call, _NearCall):
            return self.far.forward(call, q.contiguous(), k, v, scoring)
        _, _, bias = self._bias_of(call, features)
        out, lse = tiled.attend(call, q, k, v, scoring, bias)
        if not self.bias.has_sinks:
            return out, lse
        with_sinks = lse.logaddexp(_own_sinks(call, sinks))
        return out * (lse - with_sinks).exp_()[..., None], with_sinks

    def backward(
        self, call: Call, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, features, sinks = self.bias.split(q)
        if not isinstance(call, _NearCall):
            dq, dk, dv = self.far.backward(call, grad, q.contiguous(), k, v, out, lse, scoring)
            return pad(dq, (0, features.shape[3] + sinks.shape[3])), dk, dv
        rows, basis, bias = self._bias_of(call, features)
        dq, dk, dv, dbias = tiled.differentiate(call, grad, q, k, v, out, lse, scoring, bias)
        dbasis = torch.einsum("bhij,bihr->ijr", dbias, features.to(dbias.dtype))
        self.bias.gradient.index_add_(0, rows.flatten(), dbasis.flatten(0, 1).to(self.bias.gradient.dtype))
        grads = [dq, torch.einsum("bhij,ijr->bihr", dbias, basis)]
        if self.bias.has_sinks:  # a sink only shrinks the output, by its share of the softmax
            share = (_own_sinks(call, sinks) - lse).exp_()
            grads.append(-(share * (grad.to(lse.dtype) * out).sum(-1))[..., None])
        return torch.cat(grads, dim=3), dk, dv

    def _bias_of(self, call: _NearCall, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each pair's row of the table [i, j], that row [i, j, r], and the bias [b, heads, i, j]."""
        rows = call.distances.clamp_(0, self.bias.extent)  # a later key is hidden anyway
        (features,) = tiled.wide(features)
        basis = self.bias.table.to(features.dtype)[rows]
        return rows, basis, torch.einsum("bihr,ijr->bhij", features, basis)


def _own_sinks(call: _NearCall, sinks: Tensor) -> Tensor:
    """[b, i, heads]. A query's sink must count once, so it goes with the one call that has the query's own key."""
    has_own_key = ((call.distances == 0) & ~call.tile.hidden(sinks.device)).any(1)
    return tiled.wide(sinks[..., 0])[0].masked_fill(~has_own_key[:, None], -torch.inf)
