"""MiniMax's lightning attention: linear attention in which each head's state decays at a fixed rate.

Its forward has the recurrence written out, so there is no kernel to stand in for. But it is Mamba-2's recurrence with a
time step of 1, and the layer's own modules run around that kernel.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from ringspan.nn.intercept import Arguments, Method, intercept_once
from ringspan_patches.features.recurrent.layers import current_scan
from ringspan_patches.features.recurrent.recurrences import mamba2
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.hub_layers import hub_runs_all_of
from ringspan_patches.model.layers import EVERYTHING, Layer
from ringspan_patches.model.mixers import current_mixing, make_mixer
from ringspan_patches.model.registry import is_stock

_CHUNK = 128


class _LightningAttention(Layer):
    def equip(self, module: Any) -> None:
        intercept_once(module, _forward)
        make_mixer(module)

    def needs_full_sequences(self, module: Any) -> bool:
        return not is_stock(module) or hub_runs_all_of(module)  # only that forward is known to do what ours does


def _forward(layer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    if current_mixing() in (None, "whole rows") or not is_stock(layer):
        return forward(*args, **kwargs)
    inputs = Arguments(layer, args, kwargs).named
    return _on_the_shard(layer, inputs["hidden_states"], inputs.get("attention_mask"))


def _on_the_shard(layer: Any, hidden_states: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
    """The forward also returns the final state, which only a cache reads."""
    projected = layer.act_fn(layer.qkv_proj(hidden_states))
    projected = projected if mask is None else projected * mask[..., None]
    q, k, v = projected.unflatten(2, (layer.num_attention_heads, 3, layer.head_dim)).unbind(3)
    kernel = import_module("transformers.models.mamba2.modeling_mamba2").mamba2_chunk_scan
    kernel = vars(kernel).get("_ringspan", kernel)  # it has a stand-in already if a Mamba-2 model is on a ring too
    rates = -layer.slope_rate.flatten().float()
    mixed: Any = mamba2(kernel, current_scan(), v, v.new_ones(v.shape[:3]), rates, k, q, chunk_size=_CHUNK)
    gate = layer.output_gate(hidden_states).sigmoid()
    return layer.out_proj(gate * layer.norm(mixed.flatten(2).to(v.dtype))), None


# Its state is in a cache of its own, so it cannot decode on the ring.
_LIGHTNING = _LightningAttention(EVERYTHING - {"decoding"}, "has a cache of its own")
register_family(Family(model_types=["minimax"], layers={"MiniMaxLightningAttention": _LIGHTNING}))
