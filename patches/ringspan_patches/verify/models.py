"""Building the model to check."""

from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM

from ringspan_patches.model.attention import configs_of
from ringspan_patches.model.locate import has_decoder
from ringspan_patches.verify.shrink import shrink, without_randomness

_MOST_TINY_PARAMETERS = 50_000_000
_WITH_A_DECODER = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq


def auto_class(config: Any) -> Any:
    """The class that builds this config's language model, with its head."""
    if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        return AutoModelForMaskedLM
    is_multimodal = "vision_config" in config.sub_configs or type(config) not in AutoModelForCausalLM._model_mapping
    if is_multimodal and type(config) in AutoModelForImageTextToText._model_mapping:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def architecture_of(config: Any) -> Any:
    """The class that the config names, or the Auto class by which its own code is loaded."""
    for name in config.architectures or ():
        remote = (auto for auto, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{name}"))
        if found := getattr(transformers, name, None) or getattr(transformers, next(remote, ""), None):
            return found
    for auto in _WITH_A_DECODER if config.is_encoder_decoder else ():
        if type(config) in auto._model_mapping:
            return auto
    return auto_class(config)


def with_ring_attention(model: Any) -> Any:
    """Outside a decoder, eager attention would gather K and V, and only SDPA runs on the ring."""
    has_softcap = any(getattr(each, "attn_logit_softcapping", None) for each in configs_of(model.modules()))
    if not has_decoder(model) and model._supports_sdpa and not has_softcap:
        model.set_attn_implementation("sdpa")
        for config in configs_of(model.modules()):  # an encoder and a decoder may each have a copy
            if config.model_type == model.config.model_type:
                config._attn_implementation = "sdpa"
    return model


def build_model(config: Any, weights: str | None, trust_remote_code: bool = False, cls: Any = None) -> Any:
    """In fp32, with the eager attention that defines the model. Without `weights`, a tiny random one."""
    cls = cls or auto_class(config)
    settings: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    if is_auto := hasattr(cls, "_model_mapping"):
        settings["trust_remote_code"] = trust_remote_code
    torch.manual_seed(0)
    if weights is not None:
        return cls.from_pretrained(weights, config=without_randomness(config), use_safetensors=True, **settings).train()

    from_config = cls.from_config if is_auto else cls._from_config
    config = without_randomness(shrink(config))
    with torch.device("meta"):
        size = from_config(config, **settings).num_parameters()
    if size > _MOST_TINY_PARAMETERS:
        raise ValueError(f"Shrinking this config leaves {size:,} parameters. Make its sizes small by hand.")
    model = from_config(config, **settings)
    with torch.no_grad():
        for parameter in model.parameters():  # zeros would hide whatever they multiply
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.train()
