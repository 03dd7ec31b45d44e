"""A tiny model of the same architecture, with windows, indexers' budgets and position limits below the row length."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from ringspan_patches.model.family import family_of

VOCABULARY = 128
_HEADS, _HEAD_DIM, _MOST_LAYERS = 4, 16, 8
_WIDTH = _HEADS * _HEAD_DIM

# A setting whose whole name matches is lowered to the value. The first match counts.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r"index_topk|indexer_budget": 6,  # the keys that an indexer selects
    r"index_kpool|indexer_compress_ratio|index_block_size|index_topk_blocks": 2,  # in groups of this many
    r"hidden_size|d_model|n_embd|n_embed|embed_dim|embedding_(size|dim)": _WIDTH,
    r"word_embed_proj_dim|out_hidden_size|emb_dim|(input|output)_embedding_size|mamba_d_ssm|lru_width": _WIDTH,
    r".*(intermediate|ffn_hidden|ffn|ff)_(size|dim).*|n_inner|dff|d_ff|d_inner|dim_ff": 48,
    r".*(key_value|kv)_heads?|linear_num_key_heads|n_groups|mamba_n_groups": 2,
    r"(.*_)?(num|n)_(attention_|value_)?heads?|(de|en)coder_attention_heads": _HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_)?d_state|(ssm_)?state_size": _HEAD_DIM // 2,
    r".*head_dim|kv_channels|(mamba_)?d_head|dim_head|.*lora_rank": _HEAD_DIM,
    r"hidden_size_per_layer_input|.*_latent_size": _HEAD_DIM,
    r".*experts_per_tok.*|.*top_?k(_experts)?|num_selected_experts|moe_k": 2,
    r"n_group|topk_group|num_expert_groups?|.*shared_experts?|first_k_dense_replace|num_dense_layers": 1,
    r".*num_.*experts|n_routed_experts|zero_expert_num": 4,
    r".*window(_size)?|local_attention|rel_extent": 12,
    r"mm_tokens_per_image|(attention_|mamba_)?chunk_size|original_max_position_embeddings": 16,
    r"log_scaling_n_floor": 16,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 512,
    r"max_source_positions": 48,
    r"conv_dim|num_conv_pos_embeddings|d_kv": _HEAD_DIM,
    r"num_nextn_predict_layers|.*mtp.*layers": 0,
}
# Sizes that some default configs leave open.
_FOR_UNSET = {
    "head_dim": _HEAD_DIM,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
_LAYER_COUNTS = (
    "num_decoder_layers",
    "speech_encoder_layers",
    "encoder_num_hidden_layers",
    "decoder_num_hidden_layers",
    "num_encoder_layers",
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)
_RANDOM = r".*(dropout|pdrop|layerdrop|jitter|drop_path|drop_rate|mask_time_prob|mask_feature_prob).*"


def shrink(config: Any) -> Any:
    values = _shrunk(config.to_dict())
    values.pop("quantization_config", None)
    return type(config).from_dict(values)


def without_randomness(holder: Any) -> Any:
    """For a config or a module. Dropout draws differ between a ring and one process, so none can be compared."""
    for name, value in list(vars(holder).items()):
        if isinstance(value, PreTrainedConfig):
            without_randomness(value)
        elif isinstance(value, float) and re.fullmatch(_RANDOM, name):
            setattr(holder, name, 0.0)
    if "Dropout" in type(holder).__name__ and hasattr(holder, "p"):
        holder.p = 0.0
    return holder


def _overlay(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """A sub-config that the model does without stays away."""
    for name, change in changes.items():
        if not isinstance(change, dict):
            values[name] = copy.copy(change)
        elif isinstance(values.get(name), dict):
            _overlay(values[name], change)


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    unset = {name: size for name, size in _FOR_UNSET.items() if values.get(name, size) is None}
    small = {name: _lowered(str(name), value) for name, value in _fewer_layers(values | unset).items()}
    if isinstance(values.get("patch_size"), int):  # a vision encoder: few patches, and its windows are in pixels
        small |= {name: values[name] for name in ("window_size",) if name in values}
        small |= {"image_size": 4 * values["patch_size"]} if "image_size" in values else {}
    if isinstance(values.get("patch_size"), list | tuple) and "image_size" in values:
        small["image_size"] = [4 * side for side in values["patch_size"]]
    if values.get("image_grid_pinpoints"):  # the sizes that an image is cut into crops for
        side = small["vision_config"]["image_size"]
        small["image_grid_pinpoints"] = [[side, 2 * side]]
    if "initializer_range" in small:
        small["initializer_range"] = 0.1  # near-uniform attention would hide mask errors
    if "router_aux_loss_coef" in small and "output_router_logits" in small:
        small |= {"router_aux_loss_coef": 1.0, "output_router_logits": True}
    heads = values.get("num_attention_heads")
    if heads and (values.get("kv_lora_rank") or values.get("num_key_value_heads") == heads):  # no groups
        small["num_key_value_heads"] = small["num_attention_heads"]
    for side in "encoder", "decoder":
        if (name := f"{side}_num_key_value_heads") in small and values[name] == values[f"{side}_num_attention_heads"]:
            small[name] = _HEADS
    if {"linear_attention", "indexed_attention"} <= set(small.get("layer_types") or ()):
        # Its packed row is compared with each document alone, where ties fall otherwise. Few heads give many ties.
        small |= {name: 32 for name in ("index_n_heads", "indexer_n_heads") if name in small}
    if "qk_rope_head_dim" in small:
        small |= {"qk_head_dim": _HEAD_DIM, "v_head_dim": _HEAD_DIM - 4}
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in small else {}
    small |= {name: 1 for name in ("mamba_expand", "expand") if name in small}
    if isinstance(small.get("mamba_d_head"), int):
        small["mamba_d_head"] = _HEAD_DIM
    _overlay(small, family_of(values.get("model_type", "")).tiny_config)
    if isinstance(rope := small.get("rope_parameters"), dict):
        _fit_rope(rope, small)
    return small


def _lowered(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _shrunk(value)
    if isinstance(value, list):
        return [_lowered(name, item) for item in value]
    if type(value) is not int:
        return value
    if re.fullmatch(r".*token_(id|index)", name) and value >= VOCABULARY:
        special = ["image", "video", "vision_start", "vision_end"]
        return next((VOCABULARY - 1 - i for i, kind in enumerate(special) if name.startswith(kind)), 0)
    return next((min(value, most) for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name)), value)


def _fewer_layers(values: dict[str, Any]) -> dict[str, Any]:
    """The first layers, as many as it takes to have one of each kind."""
    counts = {name: values[name] for name in _LAYER_COUNTS if isinstance(values.get(name), int)}
    lists = {name: value for name, value in values.items() if isinstance(value, list)}
    layers = max(counts.values(), default=len(lists.get("layers_block_type", ())))
    per_layer = {name: value for name, value in lists.items() if len(value) == layers > 2}
    kinds = [repr(kind) for kind in zip(*per_layer.values(), strict=True)]
    kept = min(max([2, *(kinds.index(kind) + 1 for kind in kinds)]), _MOST_LAYERS)
    changes: dict[str, Any] = {}
    if values.get("num_kv_shared_layers"):  # the last layers borrow K/V from earlier ones of their kind
        changes["num_kv_shared_layers"], kept = kept, 2 * kept
    changes |= {name: min(count, kept) for name, count in counts.items()}
    changes |= {name: value[:kept] for name, value in per_layer.items()}
    # Settings that name layers must name ones that are left.
    for name in "attn_layer_indices", "full_attn_idxs", "fullatt_block_indexes", "deepstack_visual_indexes":
        if name in values and name not in per_layer:
            changes[name] = [kept - 1]
    if isinstance(overrides := values.get("per_layer_config"), dict):
        changes["per_layer_config"] = {layer: value for layer, value in overrides.items() if int(layer) < kept}
    for name in "attn_layer_period", "expert_layer_period":
        if name in values:
            changes |= {name: 2, name.replace("period", "offset"): 1}
    return values | changes


def _fit_rope(rope: dict[str, Any], config: dict[str, Any]) -> None:
    """Settings that list one entry for each frequency."""
    frequencies = int((config.get("head_dim") or _HEAD_DIM) * rope.get("partial_rotary_factor", 1)) // 2
    for name in "short_factor", "long_factor":
        if name in rope:
            rope[name] = rope[name][-frequencies:]
    if "mrope_section" in rope:
        rope["mrope_section"] = _sections(rope["mrope_section"] or [2, 1, 1], frequencies)
    if rope.get("rope_type") == "dynamic":
        config["max_position_embeddings"] = 16


def _sections(given: list[int], frequencies: int) -> list[int]:
    """The frequencies of each axis of an image. Height and width must have equally many, and may come first or last."""
    share = frequencies // len(given)
    sections = [frequencies - share * (len(given) - 1), *[share] * (len(given) - 1)]
    return sections[::-1] if given[0] == given[1] else sections
