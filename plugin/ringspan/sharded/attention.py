"""The rule for `scaled_dot_product_attention`. The first of these that fits is taken:

the batch's tokens, under a mask that the ring knows    the ring
sharded queries                                         each rank's queries against all keys, which are gathered
plain or few queries                                    all queries against each rank's keys, with a sharded softmax
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ringspan.kernels.base import Scoring
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.draws import with_own_draws
from ringspan.sharded.einsum import TokenGroups
from ringspan.sharded.fallback import gathered
from ringspan.sharded.form import Form
from ringspan.sharded.indexing import indices_along
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.statistics import exponentials, widened
from ringspan.sharded.tensor import ShardedTensor, all_plain, part_of, unwrap, wrap

_OFF_THE_RING = "With a mask of your own or other tokens than the batch's, scaled_dot_product_attention"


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
    if isinstance(query, ShardedTensor) and not query.is_small:
        attend = partial(function, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa)
        locally = with_own_draws(_local_queries, query) if dropout_p else _local_queries
        return locally(attend, query, key, value, attn_mask, is_causal)
    if not isinstance(key, ShardedTensor) or key.is_small or is_causal:
        raise NotLocal
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        return _local_keys(all_plain(query) * scale, key, value, attn_mask, dropout_p).to(dtype)


@rule_for("multi_head_attention_forward")
def _multi_head(function: Function, *args: Any, **kwargs: Any) -> Any:
    """`nn.MultiheadAttention` is Python code, whose operations have rules. Older torch cannot run it on a subclass."""
    if not hasattr(torch.overrides, "redispatch_function"):
        raise NotLocal
    return torch.overrides.redispatch_function(function, (ShardedTensor,), args, kwargs)


def _local_queries(
    attend: Function, query: ShardedTensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> Tensor:
    form, rows = query.form, query.ndim - 2
    outer = [axis for axis in form.token_axes if axis != rows]
    if form.token_axes[-1] != rows:
        return _within_each_token(attend, query, key, value, mask, is_causal)
    if any(x.shape[axis] not in (1, form.shape[axis]) for x in (key, value) for axis in outer):
        raise NotLocal
    scores = Form((*form.shape[:-1], key.shape[-2]), form.token_axes, form.spread)
    masks = None if mask is None else part_of(mask, scores)  # [local queries, heads, keys]
    if is_causal:
        row, column = (part_of(indices_along(axis, scores.shape, query.device), scores) for axis in (rows, rows + 1))
        masks = column <= row

    groups = TokenGroups(form, outer)
    count = len(groups.present)
    plain = (form.spread.ring.use(gathered(x, _OFF_THE_RING)) for x in (key, value))
    keys, values = (groups.entries(x.movedim(outer, list(range(len(outer))))) for x in plain)
    pieces = groups.split(unwrap(query)), keys, values, [None] * count if masks is None else groups.split(masks)
    results = []
    for q, k, v, seen in zip(*pieces, strict=True):
        # Kernels want four axes, and at least one query.
        front, dummy = (None,) * max(0, 4 - q.ndim), (0, 0, 0, int(not len(q)))
        q_rows, seen = (None if x is None else F.pad(x.movedim(0, -2), dummy)[front] for x in (q, seen))
        results.append(attend(q_rows, k[front], v[front], seen)[(0,) * len(front)].movedim(-2, 0)[: len(q)])
    part = groups.join(results)
    return wrap(part, form.with_features(part.shape[1:]))


def _within_each_token(
    attend: Function, query: ShardedTensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> Tensor:
    """Attention whose batch axes are the tokens, as when each token attends to its earlier layers."""
    form = query.form
    if form.token_axes[-1] > query.ndim - 3:
        raise NotLocal
    if is_causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    part = attend(*(None if x is None else part_of(x, form) for x in (query, key, value, mask)))
    return wrap(part, form.with_features(part.shape[1:]))


def _local_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    scores = widened(query) @ widened(key).mT
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights, _ = exponentials(scores, [scores.ndim - 1])
    total = weights.sum(-1, keepdim=True)
    return F.dropout(weights, dropout) @ widened(value) / total.where(total > 0, 1)  # a query may see no key
