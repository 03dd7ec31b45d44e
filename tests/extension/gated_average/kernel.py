"""Attention in plain torch, with each call's scores in memory at once."""

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring, TileCall
from ringspan.kernels.dense import DenseKernel


class ExampleKernel(DenseKernel):
    name = "example"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return q.dtype in (torch.float32, torch.float64) and not (scoring.softcap or scoring.dropout)

    def forward(self, call: TileCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        scores = _scores(call, q, k, scoring)
        return torch.einsum("bihj,bjhd->bihd", scores.softmax(-1), _expanded(v, q)), scores.logsumexp(-1)

    def backward(
        self, call: TileCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        weights = (_scores(call, q, k, scoring) - lse[..., None]).exp()  # shares of the whole ring's softmax
        dweights = torch.einsum("bihd,bjhd->bihj", grad, _expanded(v, q))
        dproducts = scoring.scale * weights * (dweights - (grad * out).sum(-1, keepdim=True))
        dq = torch.einsum("bihj,bjhd->bihd", dproducts, _expanded(k, q))
        dk = torch.einsum("bihj,bihd->bjhd", dproducts, q)
        dv = torch.einsum("bihj,bihd->bjhd", weights, grad)
        groups = k.shape[2], -1  # a K/V head gets the sum over its query heads
        return dq, dk.unflatten(2, groups).sum(3), dv.unflatten(2, groups).sum(3)


def _scores(call: TileCall, q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    """[batch, queries, heads, keys]."""
    scores = scoring.scale * torch.einsum("bihd,bjhd->bihj", q, _expanded(k, q))
    return scores.masked_fill(call.tile.hidden(q.device)[:, None], -torch.inf)


def _expanded(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2)


KERNEL = ExampleKernel()
