"""Attention in plain torch, a small piece at a time: any device, dtype and scoring.

In the formulas: b batch, i queries, j keys, h K/V heads, g query heads per K/V head, d dim.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ringspan.kernels.base import Kernel, Mods, Scoring, TileCall, at_least_fp32, lowest_score, no_keys_lse
from ringspan.schedule.tiles import Tiles
from ringspan.schedule.traced import TracedMod


class TiledKernel(Kernel[TileCall]):
    name = "tiled"
    reads_mods = True

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[TileCall]:
        side = 256 if device.type == "cpu" else 1024  # a CPU wants its cache, a GPU few launches
        return (TileCall.of(piece) for tile in tiles for piece in tile.split(side, 2 * side))

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        return attend(call, q, k, v, scoring)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        return differentiate(call, grad, q, k, v, out, lse, scoring)[:3]


def attend(
    call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A `bias` [b, heads, i, j] is added to the scores."""
    q, k, v = wide(_grouped(q, k), k, v)
    scores = _scores(q, k, scoring)
    if scoring.mods and scoring.mods.score:
        scores = scores.copy_(_modified(scores, scoring.mods.score, scoring.mods))
    scores = _masked(scores, call, bias, scoring.mods)
    lse = scores.logsumexp(-1).clamp_(min=no_keys_lse(scores.dtype))
    weights = scores.sub_(lse[..., None]).exp_()
    if scoring.dropout:
        weights *= dropout_factors(weights, scoring.dropout, scoring.seed)
    return torch.einsum("bhgij,bjhd->bihgd", weights, v).flatten(2, 3), lse.flatten(1, 2).transpose(1, 2)


def differentiate(
    call: TileCall,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dQ, dK, dV, and the gradient of the scores, which is a bias's too."""
    grad, q, out, lse = wide(*(_grouped(x, k) for x in (grad, q, out, lse)))
    k, v = wide(k, v)
    scores = _scores(q, k, scoring)
    # The derivative of a score by its query-key product.
    slope = scoring.scale * (1 - (scores / scoring.softcap) ** 2) if scoring.softcap else scoring.scale
    scores, through_score_mod = _differentiably_modified(scores, scoring.mods)
    weights = _masked(scores, call, bias, scoring.mods).sub_(_per_query(lse)).exp_()  # of the softmax over *all* keys
    dweights = torch.einsum("bihgd,bjhd->bhgij", grad, v)
    kept = weights
    if scoring.dropout:
        factors = dropout_factors(weights, scoring.dropout, scoring.seed)
        kept, dweights = weights * factors, dweights * factors
    # Softmax's backward takes off the weighted mean of dweights over all keys, which is grad . out.
    dscores = dweights.sub_(_per_query((grad * out).sum(-1))).mul_(weights)
    dproducts = through_score_mod(dscores) * slope
    return (
        torch.einsum("bhgij,bjhd->bihgd", dproducts, k).flatten(2, 3),
        torch.einsum("bhgij,bihgd->bjhd", dproducts, q),
        torch.einsum("bhgij,bihgd->bjhd", kept, grad),
        dscores.flatten(1, 2),
    )


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[b, i, heads, ...] to [b, i, h, g, ...]."""
    return x.unflatten(2, (k.shape[2], -1))


def _per_query(x: Tensor) -> Tensor:
    """[b, i, h, g] to [b, h, g, i, 1], which broadcasts over the scores."""
    return x.permute(0, 2, 3, 1)[..., None]


def wide(*tensors: Tensor) -> list[Tensor]:
    return [x.to(at_least_fp32(x.dtype)) for x in tensors]


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = torch.einsum("bihgd,bjhd->bhgij", q, k).mul_(scoring.scale)
    return scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap) if scoring.softcap else scores


def _modified(scores: Tensor, score_mod: TracedMod, mods: Mods) -> Tensor:
    by_head = scores[0].flatten(0, 1)
    return score_mod.on_grid(by_head, *mods.indices()).to(scores.dtype).expand_as(by_head).reshape(scores.shape)


def _differentiably_modified(scores: Tensor, mods: Mods | None) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The scores after any score_mod, and the function from their gradient to that of the scores before it."""
    if mods is None or (score_mod := mods.differentiable()) is None:
        return scores, lambda grad: grad
    with torch.enable_grad():
        before = scores.requires_grad_()
        after = _modified(before, score_mod, mods)

    def backpropagate(grad: Tensor) -> Tensor:
        return mods.backpropagate(score_mod, [after], [grad], [before])[0] if after.requires_grad else grad * 0

    return after.detach().clone(memory_format=torch.contiguous_format), backpropagate


def _masked(scores: Tensor, call: TileCall, bias: Tensor | None, mods: Mods | None) -> Tensor:
    if mods and mods.score:
        is_hidden = scores == -torch.inf
        scores.clamp_(min=lowest_score(scores.dtype)).masked_fill_(is_hidden, -torch.inf)
        if mods.shifts is not None:
            scores -= mods.shifts.T.unflatten(0, scores.shape[1:3])[..., None]
    if mods and mods.mask:
        hidden = ~mods.mask.on_grid(*mods.indices())
        scores.masked_fill_(hidden.unflatten(0, scores.shape[1:3]) if len(hidden) > 1 else hidden, -torch.inf)
    if bias is not None:
        scores += bias.unflatten(1, scores.shape[1:3])
    if call.tile.cuts_low or call.tile.cuts_high:
        scores.masked_fill_(call.tile.hidden(scores.device), -torch.inf)
    return scores


def dropout_factors(weights: Tensor, rate: float, seed: int) -> Tensor:
    generator = torch.Generator(weights.device).manual_seed(seed)
    kept = torch.rand(weights.shape, generator=generator, device=weights.device) >= rate
    return kept.to(weights.dtype) / ((1 - rate) or 1)  # a dropout of 1 keeps nothing
