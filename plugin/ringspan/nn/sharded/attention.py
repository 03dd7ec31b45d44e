"""Rules for attention."""

from typing import Any

from torch import Tensor

from ringspan.kernels.base import Scoring
from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.spread import NotLocal
from ringspan.nn.sharded.tensor import ShardedTensor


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
    run = query.form.spread.ring.run if isinstance(query, ShardedTensor) else None
    heads_fit = query.ndim == key.ndim == 4 and (enable_gqa or key.shape[1] in (1, query.shape[1]))
    if run is not None and heads_fit:
        scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout_p)
        if (result := run.attend(query, key, value, attn_mask, is_causal, scoring)) is not None:
            return result
    raise NotLocal
