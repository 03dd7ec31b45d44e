"""One layer's attention to its selected keys.

Under latent attention, a query would read K and V of all heads for each of its keys: 40,960 numbers with 128 heads.
So the expansion W is *absorbed* into the queries and the output, and all heads read the same 576:

    q . (latent W_key)             =   (q W_key') . latent
    sum of p x (latent W_value)    =   (sum of p x latent) W_value
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.attention.operands import Operands
from ringspan.kernels.base import Scoring
from ringspan_patches.features.indexed.rows import as_tokens
from ringspan_patches.model.attention import DecoderRun, LayerRun
from ringspan_patches.model.masks import MaskFunction
from ringspan_patches.model.shard import Shard


class Selecting(LayerRun):
    def __init__(self, run: DecoderRun, columns: Tensor) -> None:
        """`columns` are those of each query's keys in its row: [1, local tokens, budget], maybe for each K/V head."""
        super().__init__(run)
        self._columns = columns[0] if columns.ndim == 4 else columns

    def take_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """These two repeat the selection, for kernels that take no mask."""
        return {name: value for name, value in keywords.items() if name not in ("indices", "block_indices")}

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        if not isinstance(shard := self.run, Shard):
            return self.run.attend(module, mask, operands, scoring)
        attention = partial(shard.attention, module, mask)
        scorings = [replace(scoring, selected=as_tokens(columns, shard)) for columns in self._columns]
        if len(scorings) > 1:  # the ring runs once for each K/V head
            heads = map(Operands, *(x.chunk(len(scorings), dim=2) for x in operands if x is not None))
            return torch.cat([attention(*each, may_keep=False) for each in zip(heads, scorings, strict=True)], dim=2)
        if operands.expansion is None:
            return attention(operands, scorings[0])
        return _with_the_expansion_absorbed(attention, operands, scorings[0])


def _with_the_expansion_absorbed(attention: Callable[..., Tensor], operands: Operands, scoring: Scoring) -> Tensor:
    q, latent, rotary_key, sinks, expansion = operands
    assert expansion is not None
    key_part, by_head = q.shape[3] - rotary_key.shape[3], expansion.unflatten(1, (q.shape[2], -1))
    q_latent = torch.einsum("bihd,lhd->bihl", q[..., :key_part], by_head[..., :key_part])
    q = torch.cat([q_latent, q[..., key_part:].to(q_latent.dtype)], dim=3)
    # This output is several times as wide as the layer's own, and takes only the budget's work to compute again.
    scoring = replace(scoring, keys_begin_with_values=True)
    out = attention(Operands(q, rotary_key, latent, sinks), scoring, may_keep=False)
    return torch.einsum("bihl,lhd->bihd", out, by_head[..., key_part:])
