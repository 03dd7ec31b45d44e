"""Kernels for attention in which each query has a list of selected keys. Their work follows that list's length."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.base import Call, Kernel, Scoring, at_least_fp32
from ringspan.kernels.tiled import dropout_factors
from ringspan.schedule.tiles import Tiles

NO_KEY = -1  # it fills a query's list after its last key
# The log-sum-exp of a query that has selected no key of a call. Two of -inf would make a merge NaN.
NO_WEIGHT = -1e30


class SparseKernel(Kernel[Call]):
    """`scoring.selected` [queries, width] has each query's keys among those of the call, and then `NO_KEY`.

    A query may have none. Its output is then zero, and its log-sum-exp `NO_WEIGHT`.
    """

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[Call]:
        """One call for all tiles, because no query has selected a key outside them."""
        (q_start, _, k_start, *_), (_, q_stop, _, k_stop, *_) = (x.tolist() for x in tiles.table.aminmax(dim=0))
        yield Call(slice(q_start, q_stop), slice(k_start, k_stop))


def whole_keys(k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    return torch.cat([v, k], dim=3) if scoring.keys_begin_with_values else k


class GatheredKernel(SparseKernel):
    """In plain torch, on copies of the selected K/V of a few queries at a time: any device, dtype and scoring.

    In the formulas: b batch, i queries, j a query's keys, h K/V heads, g query heads per K/V head, d dim.
    """

    name = "gathered"

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        wide = at_least_fp32(q.dtype)
        out, lse = q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide), q.new_full(q.shape[:3], NO_WEIGHT, dtype=wide)
        for piece in _pieces(q, k, v, scoring):
            scores = piece.hide(piece.scores())
            piece_lse = scores.logsumexp(-1).clamp_(min=NO_WEIGHT)
            weights = scores.sub_(piece_lse[..., None]).exp_()
            if scoring.dropout:
                weights *= piece.dropout_factors(weights)
            out[:, piece.queries] = torch.einsum("bihgj,bijhd->bihgd", weights, piece.v).flatten(2, 3)
            lse[:, piece.queries] = piece_lse.flatten(2, 3)
        return out, lse

    def backward(
        self, call: Call, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_zeros(x.shape, dtype=at_least_fp32(x.dtype)) for x in (q, k, v))
        for piece in _pieces(q, k, v, scoring):
            piece_grad, piece_out, piece_lse = map(piece.of_queries, (grad, out, lse[..., None]))
            scores = piece.scores()
            slope = scoring.scale * (1 - (scores / scoring.softcap) ** 2) if scoring.softcap else scoring.scale
            weights = piece.hide(scores).sub_(piece_lse).exp_()  # shares of the softmax over *all* keys
            kept, dweights = weights, torch.einsum("bihgd,bijhd->bihgj", piece_grad, piece.v)
            if scoring.dropout:
                factors = piece.dropout_factors(weights)
                kept, dweights = weights * factors, dweights * factors
            dproducts = dweights.sub_((piece_grad * piece_out).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
            dq[:, piece.queries] = torch.einsum("bihgj,bijhd->bihgd", dproducts, piece.k).flatten(2, 3)
            piece_dk = torch.einsum("bihgj,bihgd->bijhd", dproducts, piece.q).flatten(1, 2)
            piece_dv = torch.einsum("bihgj,bihgd->bijhd", kept, piece_grad).flatten(1, 2)
            if scoring.keys_begin_with_values:
                piece_dv += piece_dk[..., : v.shape[3]]
                piece_dk = piece_dk[..., v.shape[3] :]
            dk.index_add_(1, piece.keys, piece_dk)
            dv.index_add_(1, piece.keys, piece_dv)
        return dq, dk, dv


class _Piece:
    """Some consecutive queries, q [b, i, h, g, d], each with its own k and v [b, i, j, h, d]."""

    def __init__(self, queries: slice, selected: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
        self.queries, self._scoring, self._kv_heads = queries, scoring, k.shape[2]
        self.keys, self._is_unused = selected.clamp(min=0).flatten(), selected == NO_KEY
        self.q = self.of_queries(q)

        def gathered(x: Tensor) -> Tensor:
            return x.index_select(1, self.keys).unflatten(1, selected.shape).to(self.q.dtype)

        self.k = gathered(k)
        self.v = self.k[..., : v.shape[3]] if scoring.keys_begin_with_values else gathered(v)

    def of_queries(self, x: Tensor) -> Tensor:
        return x[:, self.queries].unflatten(2, (self._kv_heads, -1)).to(at_least_fp32(x.dtype))

    def scores(self) -> Tensor:
        scores, softcap = torch.einsum("bihgd,bijhd->bihgj", self.q, self.k), self._scoring.softcap
        scores *= self._scoring.scale
        return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores

    def hide(self, scores: Tensor) -> Tensor:
        return scores.masked_fill_(self._is_unused[:, None, None], -torch.inf)

    def dropout_factors(self, weights: Tensor) -> Tensor:
        return dropout_factors(weights, self._scoring.dropout, hash((self._scoring.seed, self.queries.start)))


def _pieces(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Iterator[_Piece]:
    """Chunks of queries, each as wide as its longest key list, so that a ring's blocks cost about one budget."""
    selected = scoring.selected
    assert selected is not None
    k = whole_keys(k, v, scoring)
    most_values = 2**20 if q.is_cpu else 2**27  # a CPU wants its cache, a GPU few launches
    values_per_key = len(q) * max(q.shape[2], k.shape[2] * max(q.shape[3], v.shape[3]))
    size = max(1, most_values // (values_per_key * selected.shape[1]))
    lengths = pad((selected != NO_KEY).sum(1), (0, -len(selected) % size)).view(-1, size).amax(1)
    widths = [selected.shape[1]] * len(lengths) if q.is_meta else lengths.tolist()
    for start, width in zip(range(0, len(selected), size), widths, strict=True):
        if width:
            queries = slice(start, start + size)
            yield _Piece(queries, selected[queries, :width], q, k, v, scoring)
