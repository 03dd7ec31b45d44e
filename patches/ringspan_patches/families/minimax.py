"""MiniMax's lightning attention: linear attention in which each head's state decays at a fixed rate.

Its forward has the recurrence written out, so there is no kernel to stand in for. But it is Mamba-2's recurrence with a
time step of 1, and the layer's own modules run around that kernel.
"""

from importlib import import_module
from typing import Any

from torch import Tensor, nn

from ringspan.nn.intercept import plain_method
from ringspan_patches.features.recurrent.recurrences import mamba2
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.model.provenance import TRANSFORMERS, written_by

_CHUNK = 128


def is_lightning(layer: nn.Module) -> bool:
    return any(cls.__name__ == "MiniMaxLightningAttention" for cls in type(layer).__mro__)


def is_stock_lightning(layer: nn.Module) -> bool:
    """Only the library's forward is known to do what `lightning_attention` does."""
    return is_lightning(layer) and written_by(plain_method(layer), TRANSFORMERS)


def lightning_attention(
    layer: Any, scan: Scan | None, hidden_states: Tensor, mask: Tensor | None
) -> tuple[Tensor, None]:
    """The forward also returns the final state, which only a cache reads."""
    projected = layer.act_fn(layer.qkv_proj(hidden_states))
    projected = projected if mask is None else projected * mask[..., None]
    q, k, v = projected.unflatten(2, (layer.num_attention_heads, 3, layer.head_dim)).unbind(3)
    kernel = import_module("transformers.models.mamba2.modeling_mamba2").mamba2_chunk_scan
    kernel = vars(kernel).get("_ringspan", kernel)  # it has a stand-in already if a Mamba-2 model is on a ring too
    rates = -layer.slope_rate.flatten().float()
    mixed: Any = mamba2(kernel, scan, v, v.new_ones(v.shape[:3]), rates, k, q, chunk_size=_CHUNK)
    gate = layer.output_gate(hidden_states).sigmoid()
    return layer.out_proj(gate * layer.norm(mixed.flatten(2).to(v.dtype))), None
