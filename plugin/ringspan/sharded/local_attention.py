"""torch's own attention, for each rank's queries against all keys."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ringspan.sharded.dispatch import Function
from ringspan.sharded.draws import with_own_draws
from ringspan.sharded.einsum import TokenGroups
from ringspan.sharded.fallback import gathered
from ringspan.sharded.form import Form
from ringspan.sharded.indexing import indices_along
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, part_of, unwrap, wrap

_OFF_THE_RING = "With a sharded or trainable mask, or tokens on other axes, scaled_dot_product_attention"


def local_queries(
    sdpa: Function,
    query: ShardedTensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    dropout: float,
) -> Tensor:
    """It takes any axes and any mask, and gathers sharded keys with a warning."""
    locally = with_own_draws(_local_queries, query) if dropout else _local_queries
    return locally(partial(sdpa, dropout_p=dropout), query, key, value, mask, is_causal)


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
