"""Sizes in a transformers config, under each of the keys that configs use for them."""

from typing import Any


def config_value(config: Any, *keys: str) -> Any:
    """Return the value of the first key that is set, or None. Of per-layer values, return the largest."""
    for key in keys:
        if key in (getattr(config, "per_layer_attributes", None) or ()):
            value: Any = [getattr(layer, key) or 0 for layer in config.per_layer_config]
        else:
            value = getattr(config, key, None)
        if largest := max(value, default=0) if isinstance(value, list) else value:
            return largest
    return None


def expert_count(config: Any) -> int | None:
    """Return the number of routed experts in a layer, or None for a dense model."""
    return config_value(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def active_experts(config: Any) -> int | None:
    """Return the number of experts that each token is routed to, or None for a dense model."""
    return config_value(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def head_dims(config: Any) -> tuple[int, int]:
    """Return the size of a query or key head, and that of a value head."""
    key_dim = config_value(config, "qk_head_dim", "head_dim")
    key_dim = key_dim or config.hidden_size // config_value(config, "num_attention_heads")
    return key_dim, config_value(config, "v_head_dim") or key_dim


def layer_types(config: Any) -> list[str]:
    """Return each layer's type, also for a config that does not list them."""
    default = "sliding_attention" if config_value(config, "sliding_window") else "full_attention"
    return getattr(config, "layer_types", None) or [default] * config.num_hidden_layers
