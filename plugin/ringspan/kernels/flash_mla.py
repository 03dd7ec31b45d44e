"""Sparse attention on one latent for all heads: FlashMLA's forward, and the backward from cuDNN's frontend.

FlashMLA has no sparse backward, and the frontend's is written for FlashMLA's results.
"""

from collections.abc import Iterator
from functools import cached_property
from importlib import import_module, metadata

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.base import Call, Scoring, round_up
from ringspan.kernels.sparse import NO_KEY, NO_WEIGHT, SparseKernel, whole_keys
from ringspan.schedule.tiles import Tiles

_VALUE_DIM, _KEY_DIMS = 512, (512, 576)
_HEADS = 64, 128  # the counts that both generations take
_LIST_MULTIPLE = 512  # the forward needs 128, but the backward is compiled anew for each width
_MOST_QUERIES = 8192  # with the heads padded, a call must still have under 2^30 values


class FlashMla(SparseKernel):
    name = "flash_mla"
    generations = (9, 10)

    @cached_property
    def installed(self) -> bool:
        return all(any(metadata.distributions(name=name)) for name in ("flash_mla", "nvidia-cudnn-frontend"))

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        batch, _, heads, dim = q.shape
        return (
            self.installed
            and scoring.keys_begin_with_values
            and not (scoring.softcap or scoring.dropout)
            and not torch.are_deterministic_algorithms_enabled()  # dK is summed with atomics
            and (q.dtype, batch, *v.shape[2:]) == (torch.bfloat16, 1, 1, _VALUE_DIM)
            and dim in _KEY_DIMS
            and heads <= _HEADS[-1]
        )

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[Call]:
        for start in range(0, tiles.query_stop, _MOST_QUERIES):
            if len((strip := tiles.of_queries(start, start + _MOST_QUERIES)).table):
                yield from super().calls(strip, batch, device)

    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        indices, lengths, has_no_key = _lists(scoring)
        out, _largest_scores, lse = import_module("flash_mla").flash_mla_sparse_fwd(
            _with_all_heads(q), whole_keys(k, v, scoring)[0], indices[:, None], scoring.scale, topk_length=lengths
        )
        out, lse = (x[None, :, : q.shape[2]] for x in (out, lse))
        return out.masked_fill_(has_no_key[..., None], 0), lse.masked_fill_(has_no_key, NO_WEIGHT)

    def backward(
        self, call: Call, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        indices, lengths, has_no_key = _lists(scoring)
        lse = _with_all_heads(lse.masked_fill(has_no_key, -NO_WEIGHT))  # the key that stands in then gets no weight
        no_sinks = lse.new_full(lse.shape[1:], -torch.inf)  # the ring's log-sum-exp has them already
        operands = _with_all_heads(q), whole_keys(k, v, scoring)[0, :, 0], *map(_with_all_heads, (out, grad))
        grads = import_module("cudnn").DSA.sparse_attention_backward_wrapper(
            *operands, lse, no_sinks, indices, softmax_scale=scoring.scale, topk_length=lengths
        )
        dv, dk = grads["dkv"][None, :, None].split([_VALUE_DIM, k.shape[3]], dim=3)
        return grads["dq"][None, :, : q.shape[2]], dk, dv


def _lists(scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, their number for each query, and [queries, 1], true for a query that has none.

    The backward takes neither `NO_KEY` nor an empty list, so key 0 stands in for both.
    """
    selected = scoring.selected
    assert selected is not None
    lengths, width = (selected != NO_KEY).sum(1, dtype=torch.int32), selected.shape[1]
    indices = pad(selected.clamp(min=0), (0, round_up(width, _LIST_MULTIPLE) - width))
    return indices, lengths.clamp(min=1), lengths[:, None] == 0


def _with_all_heads(x: Tensor) -> Tensor:
    """[1, queries, heads, ...] to a contiguous [queries, 64 or 128, ...]. Heads of zeros add to no gradient."""
    missing = next(count for count in _HEADS if count >= x.shape[2]) - x.shape[2]
    return (pad(x[0], (0, 0) * (x.ndim - 3) + (0, missing)) if missing else x[0]).contiguous()


FLASH_MLA = FlashMla()
