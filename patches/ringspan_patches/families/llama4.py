"""Llama 4: an attention temperature that goes by a token's index, and experts that get no routing."""

from typing import Any

import torch
from torch import Tensor

from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import EVERYTHING, Layer, StackedExperts


class _TemperedAttention(Layer):
    reads_token_index = True  # for its chunks too

    def adjust_queries(self, module: Any, q: Tensor, indices: Tensor) -> Tensor:
        """The layer sharpens a query by its index in the sequence, and has just done so by its index in the shard."""
        if not module.attn_temperature_tuning or module.use_rope:
            return q
        both = torch.stack([indices, torch.arange(len(indices), device=indices.device)]).float()
        right, applied = torch.log1p(torch.floor((both + 1) / module.floor_scale)) * module.attn_scale + 1
        return (q * (right / applied)[:, None, None]).to(q.dtype)


register_family(
    Family(
        model_types=["llama4_text"],
        layers={
            # By its attribute, for copies of the class too: no probe is long enough to see the temperature change.
            lambda module: "attn_temperature_tuning" in vars(module): _TemperedAttention(EVERYTHING),
            "Llama4TextExperts": StackedExperts(gets_no_routing=True),
        },
        tiny_config={"floor_scale": 16},
    )
)
