"""Batches for the models that are no causal or masked language models: encoder-decoders, classifiers, audio, vision."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = 3
_FOR_EACH_SEQUENCE = "ForSequenceClassification", "ForImageClassification", "ForAudioClassification"


def make_other_batches(model: Any, length: int) -> dict[str, dict[str, Any]]:
    """One without padding, and one with it if the model takes a padding mask."""
    generator = torch.Generator().manual_seed(0)
    inputs = _INPUTS.get(model.main_input_name, _unknown)(model, length, generator)
    batch = {model.main_input_name: inputs} | _targets(model, length, generator)
    takes_a_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if not takes_a_mask or model.main_input_name == "pixel_values" or _has_a_fixed_length(model):
        return {"plain": batch}
    real = torch.arange(inputs.shape[1]) < inputs.shape[1] * torch.tensor([[1], [0.8], [0.55]])
    if model.main_input_name == "input_features":  # some of those cannot do without
        batch["attention_mask"] = torch.ones_like(real).long()
    return {"plain": batch, "padded": batch | {"attention_mask": real.long()}}


def _token_ids(vocabulary: int, length: int, generator: torch.Generator) -> Tensor:
    return torch.randint(4, vocabulary * 3 // 4, (_SEQUENCES, length), generator=generator)  # no special tokens


def _text(model: Any, length: int, generator: torch.Generator) -> Tensor:
    ids = _token_ids(model.get_input_embeddings().num_embeddings, length, generator)
    if model.config.is_encoder_decoder and isinstance(end := getattr(model.config, "eos_token_id", None), int):
        ids[:, -1] = end  # their classifiers read this token
    return ids


def _waveform(model: Any, length: int, generator: torch.Generator) -> Tensor:
    config = getattr(model.config, "encoder", None) or model.config
    samples = math.prod(getattr(config, "conv_stride", [384])) * (length + 1)
    return torch.randn(_SEQUENCES, samples, generator=generator)


def _has_a_fixed_length(model: Any) -> bool:
    """As Whisper has, whose features are [batch, channels, frames]."""
    return hasattr(model.config, "num_mel_bins") and hasattr(model.config, "max_source_positions")


def _features(model: Any, length: int, generator: torch.Generator) -> Tensor:
    config = getattr(model.config, "encoder_config", None) or model.config
    if _has_a_fixed_length(model):
        return torch.randn(_SEQUENCES, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)
    for name in "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "input_dim", "feature_size":
        if channels := getattr(config, name, None):
            return torch.randn(_SEQUENCES, 8 * length, channels, generator=generator)
    return _unknown(model)


def _image(model: Any, length: int, generator: torch.Generator) -> Tensor:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", None) or model.config
    size = getattr(config, "image_size", 224)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    return torch.randn(_SEQUENCES, *frames, getattr(config, "num_channels", 3), *sides, generator=generator)


def _unknown(model: Any, *_: Any) -> Tensor:
    raise ValueError(
        f"ringspan cannot make up the {model.main_input_name} of {type(model).__name__}. "
        "Call ringspan.verify(model, batch) in Python, with a batch from the model's own processor."
    )


_INPUTS = {"input_ids": _text, "input_values": _waveform, "input_features": _features, "pixel_values": _image}


def _targets(model: Any, length: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Without any, the model's outputs themselves are compared."""
    config, name = model.config, type(model).__name__
    if name.endswith(_FOR_EACH_SEQUENCE):
        return {"labels": torch.arange(_SEQUENCES) % config.num_labels} if config.num_labels > 1 else {}
    if name.endswith("ForTokenClassification"):
        return {"labels": torch.randint(config.num_labels, (_SEQUENCES, length), generator=generator)}
    if name.endswith("ForCTC"):
        return {"labels": _token_ids(config.vocab_size, max(1, length // 8), generator)}
    if not config.is_encoder_decoder:
        return {}
    decoder = getattr(config, "decoder", None) or config.get_text_config()
    ids = _token_ids(decoder.vocab_size, length * 2 // 3 + 1, generator)
    return {"decoder_input_ids": ids.roll(1, 1)} | ({"labels": ids} if model.can_generate() else {})
