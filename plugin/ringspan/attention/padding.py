"""Attention in which padding asks like any token, but is never seen.

A mask gives each query one interval of keys, which padding may interrupt. So one more feature hides those keys instead:

    query  q | 256        key  k | 0            score  q . k
                       padding k | -128 / scale        q . k - 32768, whose weight is exactly zero

A softcap lifts that score back to -cap. One more feature of V then measures the weight that the padding has got:

    value  v | 0          padding 0 | 1         result  sum of weight x v / (1 - the padding's weight)
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan import remedies
from ringspan.attention.operands import Operands
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring

_ADDED = 8  # features, because kernels want a multiple of 8
_IN_QUERY, _IN_KEY = 256.0, -128.0  # each fits into fp16


def hiding_padding(
    attention: Callable[[Operands], Tensor],
    operands: Operands,
    scoring: Scoring,
    is_padding: Tensor,
    sees_nothing: Tensor,
) -> Tensor:
    """The flags are [1, tokens, 1, 1]. A query that sees only padding gets zeros, as it does from SDPA."""
    q, k, v = operands.q, operands.k, operands.v
    hidden = is_padding.to(k.dtype).expand(*k.shape[:3], _ADDED) * (_IN_KEY / scoring.scale / _ADDED)
    widened = operands._replace(q=pad(q, (0, _ADDED), value=_IN_QUERY), k=torch.cat([k, hidden], dim=3))
    if not scoring.softcap:
        return attention(widened).masked_fill(sees_nothing, 0)
    if scoring.dropout:
        raise UnsupportedError(
            "Attention with both a softcap and dropout cannot compute padding on the ring. Pass sequences without "
            f"padding, or, if your code ignores the outputs there, set {remedies.option('skip_padding', True)}."
        )
    v = torch.cat([v.masked_fill(is_padding, 0), is_padding.to(v.dtype).expand(*v.shape[:3], _ADDED)], dim=3)
    out = attention(widened._replace(v=v))
    return out[..., :-_ADDED] / (1 - out[..., -1:]).masked_fill(sees_nothing, 1)
