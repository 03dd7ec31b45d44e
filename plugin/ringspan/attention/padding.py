"""Attention in which padding asks like any token, but is never seen.

A mask gives each query one interval of keys, which padding may interrupt. So one more feature hides those keys instead:

    query  q | 256        key  k | 0            score  q . k
                       padding k | -128 / scale        q . k - 32768, whose weight is exactly zero
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring

_ADDED = 8  # features, because kernels want a multiple of 8
_IN_QUERY, _IN_KEY = 256.0, -128.0  # each fits into fp16


def hiding_padding(
    attention: Callable[[list[Tensor]], Tensor],
    operands: list[Tensor],
    scoring: Scoring,
    is_padding: Tensor,
    sees_nothing: Tensor,
) -> Tensor:
    """The flags are [1, tokens, 1, 1]. A query that sees only padding gets zeros, as it does from SDPA."""
    if scoring.softcap:
        raise UnsupportedError(
            "Attention with a softcap cannot compute padding on the ring. Pass rows without padding."
        )
    q, k, v, *weights = operands
    hidden = is_padding.to(k.dtype).expand(*k.shape[:3], _ADDED) * (_IN_KEY / scoring.scale / _ADDED)
    widened = pad(q, (0, _ADDED), value=_IN_QUERY), torch.cat([k, hidden], dim=3)
    return attention([*widened, v, *weights]).masked_fill(sees_nothing, 0)
