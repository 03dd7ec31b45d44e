"""The types whose default config does not give a model that trains on a row of text."""

import torch


def _rope(*sections):
    """How many frequencies each axis of an image gets. Checkpoints state it, and `shrink` then scales it."""
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}


def _with_rope(*sections):
    return {"text_config": {"rope_parameters": _rope(*sections)}}


_WITH_QUERIES = "blip-2", "instructblip"
_QUERIES, _PLACEHOLDER = 2, 127  # an image becomes this many tokens, which have this ID
_WITH_AN_INDEXER = {"num_hidden_layers": 2, "layer_types": ["full_attention", "indexed_attention"]}
_COMPASS = {"rope_parameters": {"full_attention": _rope(24, 20, 20)}}
_QWEN4_EXP = {
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256},
    **{"indexer_budget": 6, "indexer_compress_ratio": 2},
}

# Default configs that are incomplete, or that leave out the layers for which the family is known.
COMPLETIONS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma4": {"vision_config": {}},
    "gemma4_text": {"num_kv_shared_layers": 6},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl": {"text_config": _WITH_AN_INDEXER},
    "minimax_m3_vl_text": _WITH_AN_INDEXER,
    "phimoe": {"sliding_window": 12},
    "qwen2_moe": {"use_sliding_window": True},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    **{kind: {"num_query_tokens": _QUERIES, "image_token_index": _PLACEHOLDER} for kind in _WITH_QUERIES},
    "instructblipvideo": {"num_query_tokens": _QUERIES, "video_token_index": _PLACEHOLDER},
    "kosmos-2": {"latent_query_num": _QUERIES},
    "chameleon": {"vocabulary_map": {"<image>": 127, "IMGIMGAZ": 126}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "deepseek_ocr2": {
        "text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"], "n_group": 1, "topk_group": 1}
    },
    "ernie4_5_vl_moe": _with_rope(22, 22, 20),
    **dict.fromkeys(["glm46v", "glm4v", "glm4v_moe", "glm_ocr", "glmga"], _with_rope(8, 12, 12)),
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "text_config": {"model_type": "granite4_vision_text"},
    },
    "hunyuan_vl": _with_rope(16, 16, 16, 16),
    "paddleocr_vl": _with_rope(16, 24, 24),
    "qwen2_5_omni_thinker": _with_rope(16, 24, 24) | {"vision_start_token_id": 151652},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "step3p7": {"text_config": {"sliding_window": 512}},
    **{kind: {"vocab_size": 32} for kind in ("wav2vec2-bert", "wav2vec2-conformer")},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "xmod": {"default_language": "en_XX"},
}

# By reason.
LEFT_OUT = {
    "It needs `timm` or `scipy`, which the tests do not install.": [
        *("fast_vlm", "gemma3n", "inkling_mm_model", "perception_lm"),
    ],
    "It drafts tokens from another model's K/V, and has no loss.": ["gemma4_assistant", "gemma4_unified_assistant"],
    "It denoises a block of tokens after an encoder's cache, and has no loss.": ["diffusion_gemma"],
    "transformers' Auto classes cannot build it.": ["evolla"],
    "It learns a robot's actions, and no tokens.": ["pi0", "pi05"],
    "Its rows are several codebooks of audio, and no text.": ["musicgen", "musicgen_melody"],
}


def fitted(model, batches):
    """The batches in the form that the plain model needs, without those that it cannot run."""
    cannot_pack = model.config.model_type in ("git", "instructblipvideo")  # their images take the text's position IDs
    return {
        name: _with_required_inputs(model, batch)
        for name, batch in batches.items()
        if not (cannot_pack and name == "packed")
    }


def _with_required_inputs(model, batch):
    """Some types do not train without token types, or without an image in each row."""
    kind, ids = model.config.model_type, batch.get("input_ids")
    if kind == "molmo2":
        return {"mm_token_type_ids": torch.zeros_like(ids)} | batch
    if (
        kind not in ("blip", "git", "idefics", "instructblipvideo", "kosmos-2", *_WITH_QUERIES)
        or "pixel_values" in batch
    ):
        return batch

    side = model.config.vision_config.image_size
    pixels = torch.randn(len(ids), 3, side, side, generator=torch.Generator().manual_seed(0))
    if kind in ("blip", "git"):
        return batch | {"pixel_values": pixels}
    if kind == "idefics":
        return batch | {"pixel_values": pixels[:, None], "image_attention_mask": torch.ones(*ids.shape, 1).bool()}

    real = batch.get("attention_mask", torch.ones_like(ids))
    is_image = real.bool() & (real.cumsum(1) <= _QUERIES)
    batch = batch | {"input_ids": ids.masked_fill(is_image, _PLACEHOLDER), "pixel_values": pixels}
    batch["labels"] = batch["labels"].masked_fill(is_image, -100)
    if kind == "kosmos-2":
        return batch | {"image_embeds_position_mask": is_image}
    if kind == "instructblipvideo":
        batch["pixel_values"] = pixels[:, None]
    return batch if kind == "blip-2" else batch | {"qformer_input_ids": ids[:, -3:]}
