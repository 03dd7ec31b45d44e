"""Attention in plain torch, a small block at a time: any device, dtype and scoring."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ringspan.kernels.base import Kernel, Scoring, TileCall
from ringspan.schedule.tiles import Tiles


class TiledKernel(Kernel[TileCall]):
    """In the formulas: b batch, i queries, j keys, h K/V heads, g query heads per K/V head, d dim."""

    name = "tiled"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        side = 256 if device.type == "cpu" else 1024  # a CPU wants its cache, a GPU few launches
        return (TileCall.of(block) for tile in tiles for block in tile.blocks(side, 2 * side))

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        q, k, v = _wide(_grouped(q, k), k, v)
        scores = _hide(_scores(q, k, scoring), call)
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse[..., None]).exp_()
        if scoring.dropout:
            weights *= _dropout_factors(weights, scoring)
        return torch.einsum("bhgij,bjhd->bihgd", weights, v).flatten(2, 3), lse.flatten(1, 2).transpose(1, 2)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, out, lse = _wide(*(_grouped(x, k) for x in (grad, q, out, lse)))
        k, v = _wide(k, v)
        scores = _scores(q, k, scoring)
        slope = scoring.scale * (1 - (scores / scoring.softcap) ** 2) if scoring.softcap else scoring.scale
        weights = _hide(scores, call).sub_(lse.permute(0, 2, 3, 1)[..., None]).exp_()
        dweights = torch.einsum("bihgd,bjhd->bhgij", grad, v)
        kept = weights
        if scoring.dropout:
            factors = _dropout_factors(weights, scoring)
            kept, dweights = weights * factors, dweights * factors
        dscores = dweights.sub_((grad * out).sum(-1).permute(0, 2, 3, 1)[..., None]).mul_(weights).mul_(slope)
        return (
            torch.einsum("bhgij,bjhd->bihgd", dscores, k).flatten(2, 3),
            torch.einsum("bhgij,bihgd->bjhd", dscores, q),
            torch.einsum("bhgij,bihgd->bjhd", kept, grad),
        )


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    return x.unflatten(2, (k.shape[2], -1))


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = torch.einsum("bihgd,bjhd->bhgij", q, k).mul_(scoring.scale)
    return scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _hide(scores: Tensor, call: TileCall) -> Tensor:
    if call.tile.cuts_low or call.tile.cuts_high:
        scores.masked_fill_(call.tile.hidden(scores.device), -torch.inf)
    return scores


def _dropout_factors(weights: Tensor, scoring: Scoring) -> Tensor:
    generator = torch.Generator(weights.device).manual_seed(scoring.seed)
    kept = torch.rand(weights.shape, generator=generator, device=weights.device) >= scoring.dropout
    return kept.to(weights.dtype) / (1 - scoring.dropout or 1)
