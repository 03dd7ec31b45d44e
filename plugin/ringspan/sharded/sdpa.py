"""The rule for `scaled_dot_product_attention`. The first of these that fits is taken:

a decoder's batch, under the model's own mask     that decoder's ring
sharded sequences                                 `attend`
queries that are sharded along other axes         each rank's queries against all keys, which are gathered
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Scoring
from ringspan.sharded.attention import attend
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.local_attention import local_queries
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, all_plain


@rule_for("scaled_dot_product_attention")
def _sdpa(
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    # A tiny plain call raises the plain errors about dtypes, and tells the one that autocast chooses.
    dtype = function(*(x.new_zeros(1, 1, 1) for x in (query, key, value))).dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if type(attn_mask).__name__ == "CausalBias" and not is_causal and query.ndim == 4:  # torch's, which holds no values
        bias: Any = attn_mask
        ahead = bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0
        return attend(query, key, value, mask=lambda _, __, q, k: k <= q + ahead, scale=scale, dropout=dropout_p)
    run = query.form.spread.ring.run if isinstance(query, ShardedTensor) else None
    heads_fit = query.ndim == key.ndim == 4 and (enable_gqa or key.shape[1] in (1, query.shape[1]))
    if run is not None and heads_fit:
        scoring = Scoring(scale, dropout=dropout_p)
        if (result := run.attend(query, key, value, attn_mask, is_causal, scoring)) is not None:
            return result

    if not query.ndim == key.ndim == value.ndim >= 3 or (is_causal and attn_mask is not None):
        raise NotLocal
    if any(0 in x.shape for x in (query, key, value)):
        raise NotLocal
    if isinstance(key, ShardedTensor) and not key.is_small:
        query = all_plain(query) if query.shape[-2] == 1 else query  # its only token axis is the batch
        query = query.expand(len(key), *query.shape[1:]) if len(query) == 1 < len(key) else query
    if _fits_the_ring(query, key, value, attn_mask, enable_gqa):
        on_the_ring = partial(attend, causal=is_causal, scale=scale, dropout=dropout_p)
        if query.ndim == 4:
            return on_the_ring(query, key, value, mask=attn_mask)
        mask = attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return on_the_ring(query[:, None], key[:, None], value[:, None], mask=mask)[:, 0]
    if not isinstance(query, ShardedTensor) or query.is_small:
        raise NotLocal
    sdpa = partial(function, scale=scale, enable_gqa=enable_gqa)
    return local_queries(sdpa, query, key, value, attn_mask, is_causal, dropout_p)


def _fits_the_ring(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether the operands are [batch, heads, tokens, dim], or have no heads, and only their tokens are sharded."""
    forms = [x.form for x in (query, key, value) if isinstance(x, ShardedTensor)]
    tokens = query.ndim - 2
    if query.ndim > 4 or not forms or all(x.is_small for x in (query, key, value) if isinstance(x, ShardedTensor)):
        return False
    if any(form.token_axes not in ((0, tokens), (tokens,)) or form.spread.pieces > 1 for form in forms):
        return False
    if key.shape[:-1] != value.shape[:-1] or len(key) not in (1, len(query)) or key.shape[-1] != query.shape[-1]:
        return False
    if query.ndim == 4 and (query.shape[1] % key.shape[1] or not (enable_gqa or key.shape[1] in (1, query.shape[1]))):
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (key.shape[-2], *reversed(query.shape[:-1])), strict=False)
    is_cast = mask.is_floating_point() and not mask.is_meta and torch.is_autocast_enabled(mask.device.type)
    has_a_valid_dtype = is_cast or mask.dtype in (torch.bool, torch.float32, query.dtype)
    return has_a_valid_dtype and 2 <= mask.ndim <= query.ndim and all(size in (1, full) for size, full in sizes)
