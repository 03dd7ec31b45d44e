"""The rule for `nn.MultiheadAttention`, whose own code merges the batch with the heads and expands its masks."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_EXTRA_KEYS = "bias_k", "bias_v", "static_k", "static_v"


@rule_for("multi_head_attention_forward")
def _multi_head(function: Function, *args: Any, **kwargs: Any) -> Any:
    (bound := _SIGNATURE.bind(*args, **kwargs)).apply_defaults()
    given = bound.arguments
    if _is_ordinary(**given):
        return _attend(**given)
    # It is Python code, whose operations have rules. Older torch cannot run it on a subclass.
    if not hasattr(torch.overrides, "redispatch_function"):
        raise NotLocal
    return torch.overrides.redispatch_function(function, (ShardedTensor,), args, kwargs)


def _is_ordinary(query: Tensor, key: Tensor, value: Tensor, num_heads: int, **given: Any) -> bool:
    """A batched call with no extra keys, for which torch would raise no error of its own."""
    if given["add_zero_attn"] or any(given[name] is not None for name in _EXTRA_KEYS):
        return False
    if not (query.ndim == key.ndim == value.ndim == 3 and key.shape[:2] == value.shape[:2]):
        return False
    mask, padding, (queries, batch), keys = given["attn_mask"], given["key_padding_mask"], query.shape[:2], len(key)
    mask_fits = (
        not given["is_causal"] if mask is None else mask.shape in ((queries, keys), (batch * num_heads, queries, keys))
    )
    return mask_fits and key.shape[1] == batch and (padding is None or padding.shape == (batch, keys))


def _attend(query: Tensor, key: Tensor, value: Tensor, num_heads: int, **given: Any) -> tuple[Tensor, Tensor | None]:
    """The inputs and the output are [tokens, batch, width]."""
    q, k, v = (x.unflatten(2, (num_heads, -1)).permute(1, 2, 0, 3) for x in _project(query, key, value, **given))
    mask, padding = (_additive(given[name], q.dtype) for name in ("attn_mask", "key_padding_mask"))
    dropout = given["dropout_p"] if given["training"] else 0.0
    is_causal = (
        given["is_causal"] and padding is None and not given["need_weights"]
    )  # only then does torch take the hint
    if mask is not None:
        mask = None if is_causal else mask.unflatten(0, (-1, num_heads)) if mask.ndim == 3 else mask
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]

    weights = None
    if given["need_weights"]:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        out = weights @ v
        weights = weights.mean(1) if given["average_attn_weights"] else weights
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
    return F.linear(out.permute(2, 0, 1, 3).flatten(2), given["out_proj_weight"], given["out_proj_bias"]), weights


def _project(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, ...]:
    weight, bias = given["in_proj_weight"], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    elif query is key is value:
        return F.linear(query, weight, bias).chunk(3, -1)
    else:
        weights = weight.chunk(3)
    return tuple(map(F.linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3)))


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Here True hides a key."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
