"""Tiny models and batches for diffusers' transformers, made from the names in their signatures."""

import inspect
import re
from functools import cache

import torch

from ringspan_patches.verify.compare import loss_or_outputs
from tests.modules.zoo import drawn, with_large_weights

BATCH, TEXT, WIDTH = 2, 8, 32
FRAMES, HEIGHT, COLUMNS = 3, 8, 12
# A setting whose whole name matches is lowered to the value. Head sizes stay, because RoPE's axes must add up to them.
_LIMITS = {
    r".*(layers|blocks|depth)(_single_blocks)?": 1,
    r"(num_)?(audio_)?(num_)?(cross_)?(attention_|kv_|key_value_)?(attention_)?heads|n_(kv_)?heads": 2,
    r"(joint_attention|text_embed|text|caption_projection|pooled_projection|in_text|context_in|cap_feat)_dim2?": WIDTH,
    r"caption_channels|ffn_dim|mlp_dim|ff_dim": WIDTH,
    r"vocab_size": 128,
}
_TEXT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "context_in_dim", "cap_feat_dim"),
    *("cross_attention_dim", "text_in_dim", "text_hidden_dim"),
)
_INNER = "inner"  # stands for heads x head size
SETTINGS = {
    "AllegroTransformer3DModel": {"cross_attention_dim": _INNER, "use_rotary_positional_embeddings": False},
    "AuraFlowTransformer2DModel": {"caption_projection_dim": _INNER},
    "CogVideoXTransformer3DModel": {"max_text_seq_length": TEXT},
    "ConsisIDTransformer3DModel": {"max_text_seq_length": TEXT, "cross_attn_interval": 1},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "LatteTransformer3DModel": {
        **{"in_channels": 4, "out_channels": 4, "patch_size": 2, "caption_channels": WIDTH, "video_length": FRAMES},
        **{"norm_type": "ada_norm_single", "cross_attention_dim": _INNER},
    },
    "LTXVideoTransformer3DModel": {"cross_attention_dim": _INNER},
    "Lumina2Transformer2DModel": {"hidden_size": 192},
    "PixArtTransformer2DModel": {"cross_attention_dim": _INNER, "caption_channels": WIDTH, "sample_size": 16},
    "SanaTransformer2DModel": {"cross_attention_dim": _INNER, "cross_attention_head_dim": 32},
    "SanaVideoTransformer3DModel": {"cross_attention_dim": _INNER},
    "SD3Transformer2DModel": {"caption_projection_dim": _INNER, "num_layers": 2},
    "Transformer2DModel": {"in_channels": 32},
    "TransformerTemporalModel": {"in_channels": 32},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


@cache
def classes():
    import diffusers
    from diffusers.models import transformers

    found = (getattr(transformers, name) for name in sorted(dir(transformers)))
    return {cls.__name__: cls for cls in found if inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin)}


def _settings(name):
    defaults = {key: each.default for key, each in inspect.signature(classes()[name].__init__).parameters.items()}
    lowered = {
        key: min(value, most)
        for key, value in defaults.items()
        for pattern, most in _LIMITS.items()
        if type(value) is int and re.fullmatch(pattern, key)
    }
    heads, size = (defaults.get(key) for key in ("num_attention_heads", "attention_head_dim"))
    for key in "hidden_size", "dim":  # where the head size follows from the width
        if heads and type(defaults.get(key)) is int:
            lowered[key] = defaults[key] // heads * 2
    return lowered | {key: 2 * size if value == _INNER else value for key, value in SETTINGS.get(name, {}).items()}


def _batches(model):
    """Candidates, one for each way in which these models lay out their latents."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    channels, tokens = config.get("in_channels") or 4, FRAMES * HEIGHT * COLUMNS // 4
    width = next((config[name] for name in _TEXT_WIDTHS if type(config.get(name)) is int), WIDTH)
    real, grid = torch.arange(TEXT) < torch.tensor([[TEXT], [TEXT - 3]]), (FRAMES, HEIGHT // 2, COLUMNS // 2)
    axes = len(config.get("axes_dims_rope") or "abc")
    known = {
        **dict.fromkeys(["timestep", "r_timestep"], torch.tensor([20.0, 700.0])),
        **dict.fromkeys(["encoder_attention_mask", "encoder_hidden_states_mask"], real),
        **dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.tensor([[8.0, 12.0]] * BATCH)),
        "encoder_hidden_states": drawn(BATCH, TEXT, width, seed=1),
        "pooled_projections": drawn(BATCH, config.get("pooled_projection_dim") or WIDTH, seed=2),
        "img_ids": torch.arange(tokens)[:, None].remainder(torch.arange(axes) + 5).float(),
        "txt_ids": torch.zeros(TEXT, axes),
        "img_shapes": [[grid]] * BATCH,
        "class_labels": torch.arange(BATCH),
        "control_hidden_states": drawn(BATCH, config.get("vace_in_channels") or 1, FRAMES, HEIGHT, COLUMNS),
        **dict(zip(["num_frames", "height", "width"], grid, strict=True)),
    }
    optional = {"guidance": torch.ones(BATCH), "padding_mask": torch.zeros(1, 1, HEIGHT, COLUMNS)}
    image = HEIGHT, COLUMNS
    shapes = (tokens, channels), (channels, FRAMES, *image), (FRAMES, channels, *image), (channels, *image)
    for shape in (*shapes, (channels, HEIGHT, HEIGHT), (channels, tokens)):
        for extra in {}, optional:
            given = known | extra | {"hidden_states": drawn(BATCH, *shape)}
            yield {name: value for name, value in given.items() if name in parameters}


def model_and_batch(name):
    """None if no candidate fits the model."""
    try:
        with torch.device("meta"):
            if sum(weight.numel() for weight in classes()[name](**_settings(name)).parameters()) > 50_000_000:
                return None
        torch.manual_seed(0)
        model = with_large_weights(classes()[name](**_settings(name)), scale=0.02)
    except Exception:
        return None
    for batch in _batches(model):
        try:
            if loss_or_outputs(model, batch).isfinite():
                return model, batch
        except Exception:
            continue
    return None
