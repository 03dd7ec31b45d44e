"""Families that need only a tiny config, because they tie sizes together in ways that the names do not tell."""

from typing import Any

from ringspan_patches.model.family import Family, register_family

_HEADS, _HEAD_DIM, _WIDTH = 4, 16, 64  # of a shrunk config
_TINY_CODEC = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 32}
_FEEDS_THE_TEXT = {"text_hidden_size": _WIDTH}
# The attention block is shared, so there must be two layers that have it.
_ZAMBA = {
    **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    **{"attention_hidden_size": 2 * _WIDTH, "attention_head_dim": 2 * _HEAD_DIM},
}

_TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "vision_config": _TINY_CODEC | {"codebook_size": 8},
        "audio_config": {
            **{"codebook_dim": _WIDTH, "codebook_size": 8, "num_filters": 4},
            **{"decoder_hidden_size": _WIDTH, "decoder_num_layers": 1},
        },
        **{"image_token_offset": 104, "audio_token_offset": 112},
    },
    "chameleon": {"vq_config": _TINY_CODEC},
    "deepseek_ocr2": {
        "vision_config": {"sam_config": {"global_attn_indexes": [1], "downsample_channels": [32, _WIDTH]}}
    },
    # Its config counts attention and the MLP as a layer each.
    "dory": {
        **{"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6},
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "dots3_note": {
        "vision_config": {"adapter_in_dim": _WIDTH, "adapter_out_dim": _WIDTH},
        "audio_config": {
            "adapter_input_size": _WIDTH,
            "adapter_out_dim": _WIDTH,
            "downsample_hidden_size": 8,
            "conv_output_size": 128,
        },
    },
    "dots3_note_text": {"head_dim": _HEAD_DIM},
    "glm5_next": {"text_config": {"index_kpool": 2, "head_dim": 0, "qk_head_dim": _HEAD_DIM // 2}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1] * 4,
        "qformer_config": {"encoder_hidden_size": _WIDTH},
    },
    "hunyuan_vl": {"vision_config": _FEEDS_THE_TEXT},
    "janus": {
        "vision_config": {"projection_dim": _WIDTH},
        "vq_config": _TINY_CODEC | {"num_embeddings": 8, "projection_dim": _WIDTH, "image_token_embed_dim": _WIDTH},
    },
    "mistral4": {"head_dim": _HEAD_DIM},
    "muse_spark": {
        "text_config": {"moe_hidden_size": _WIDTH // 2},
        "audio_config": {"hidden_sizes": [8] * 4},
        **{"out_hidden_size": 4 * _WIDTH, "projector_hidden_size": _WIDTH},
    },
    "zamba": _ZAMBA | {"mamba_dt_rank": 4},
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "n_mamba_heads": _HEADS, "mamba_headdim": _HEAD_DIM},
}

for model_type, tiny_config in _TINY_CONFIGS.items():
    register_family(Family(model_types=[model_type], tiny_config=tiny_config))
