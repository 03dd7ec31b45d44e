"""The model's config, as it goes from stage to stage."""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ringspan.training.pretraining.rope import Rope
from ringspan.training.pretraining.settings import PretrainSettings


class Architecture:
    """The config of `run.model` with the changes of `run.config`. Each stage then changes it further, in place."""

    def __init__(self, run: PretrainSettings) -> None:
        self._name, self.config = run.model, _read_config(run)
        self._text = self.config.get_text_config()
        self.source_dtype = self.config.dtype or self._text.dtype or torch.float32
        # Some configs have rope_parameters that their model does not use, so the buffers decide.
        self._channels = self._rotating_channels()
        self._rope = Rope(self._text) if self._channels and getattr(self._text, "rope_parameters", None) else None

    def blank(self) -> Any:
        """The model as it now is, on the meta device and with a config of its own."""
        try:
            with torch.device("meta"):
                config = copy.deepcopy(self.config)
                return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"Cannot build {self._name} with this config: {error!r}") from error

    def _rotating_channels(self) -> dict[str, int]:
        return {name: buffer.numel() for name, buffer in self.blank().named_buffers() if "inv_freq" in name}

    def as_json(self) -> dict[str, Any]:
        return json.loads(self.config.to_json_string(use_diff=False))

    @property
    def length(self) -> int | None:
        return getattr(self._text, "max_position_embeddings", None)

    def scale_rope(self, run: PretrainSettings, as_first_release: bool) -> None:
        if self._rope is None:
            if run.rope_scaling:
                raise ValueError(f"{self._name} has no RoPE that its config can scale. Leave rope_scaling out.")
            return
        try:
            if as_first_release and "rope_type" in self._text.rope_parameters:
                self._rope.merge(run.rope_scaling, run.seq_len)
            elif run.rope_scaling:
                self._rope.scale(run.rope_scaling, run.seq_len)
            if run.rope_scaling and self._rotating_channels() != self._channels:  # as YaRN on proportional RoPE
                raise ValueError(
                    "it would change how many of a head's channels rotate. Set factor or rope_theta alone."
                )
        except ValueError as error:
            raise ValueError(f"rope_scaling: {error}") from error

    def lengthen(self, tokens: int, has_weights: bool) -> None:
        """Let the config claim at least so many positions."""
        if self._rope:
            self._rope.lengthen(tokens)
        elif (before := self.length) and before < tokens:
            weights = self.blank().num_parameters()
            self._text.max_position_embeddings = tokens
            if has_weights and self.blank().num_parameters() != weights:
                raise ValueError(
                    f"{self._name} has learned a table of {before} positions, which cannot grow to seq_len={tokens}. "
                    "Use shorter sequences, or a model with RoPE."
                )

    def describe_reach(self, seq_len: int, has_weights: bool) -> list[str]:
        if self._rope is None:
            return ["The model has no RoPE to scale."]
        lines = [self._rope.describe()]
        if seq_len > self._rope.reach:
            remedy = self._rope.remedy_for(seq_len)
            lines.append(f"warning: seq_len={seq_len} is beyond the {self._rope.reach:,} tokens of RoPE. {remedy}")
            lines[-1] += "" if has_weights else " A model that starts from scratch can also learn them as they are."
        return lines

    def note_training(self, seq_len: int) -> None:
        if self._rope:
            self._rope.note_training(seq_len)


def _read_config(run: PretrainSettings) -> Any:
    """A name in `run.config` that a nested config lacks at its top is its text model's."""
    changes = copy.deepcopy(run.config)
    try:
        config, unknown = AutoConfig.from_pretrained(
            run.model, return_unused_kwargs=True, trust_remote_code=False, **changes
        )
    except ArithmeticError as error:
        raise ValueError(f"config: {changes} does not make a model: {error}") from error
    except OSError as error:
        where = "" if Path(run.model).exists() else f" It is not a folder in {Path.cwd()}, nor beside the config file."
        raise OSError(f"Cannot read the config of model={run.model}.{where} {error}") from error
    text = config.get_text_config()
    for name in sorted(changes):
        if text is not config and hasattr(text, name):
            setattr(text, name, changes[name])
        elif name in unknown:
            raise ValueError(f"The config of {run.model} has no {name!r}.")
    for name in "layer_types", "mlp_layer_types":  # or the model would not build, or its export not load
        if "num_hidden_layers" in changes and name not in changes and (kinds := vars(text).get(name)):
            setattr(text, name, _for_layers(kinds, text.num_hidden_layers, name))
    if "rope_parameters" in changes:
        text.standardize_rope_params()
    _check_sizes(text)
    return config


def _check_sizes(text: Any) -> None:
    """transformers builds a model with these mistakes, which then fails in its first forward."""
    names = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = {name: size for name in names if isinstance(size := vars(text).get(name), int)}
    for name in (name for name, size in sizes.items() if size < 1):
        raise ValueError(f"config: {name} must be at least 1, not {sizes[name]}.")
    if (heads := sizes.get("num_attention_heads", 0)) % (kv_heads := sizes.get("num_key_value_heads", 1)):
        raise ValueError(f"config: num_key_value_heads={kv_heads} must divide num_attention_heads={heads}.")


def _for_layers(kinds: list[str], layers: int, name: str) -> list[str]:
    if layers > len(kinds) and len(set(kinds)) > 1:
        raise ValueError(f"The model's {len(kinds)} layers are of several types. For {layers}, set {name} in `config`.")
    return (kinds * layers)[:layers]


def router_keywords(model: Any, run: PretrainSettings) -> tuple[dict[str, bool], list[str]]:
    """What turns a router's auxiliary loss on or off in a batch, and the lines that say so.

    In the config, the switch would reach the export, and slow down or break every use of it.
    """
    text = model.config.get_text_config()
    names = " ".join(name for name, _ in model.named_parameters())
    if not hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func"):
        unbalanced = f"transformers gives {text.model_type} no auxiliary loss, so nothing balances its experts."
        return {}, [unbalanced] * ("expert" in names)
    if "expert" not in names and "router" not in names:  # a dense model of a family that may have experts
        return {}, []
    asked = run.config | run.config.get("text_config", {})
    if not (run.router_loss and asked.get("output_router_logits", True)):
        return {"output_router_logits": False}, ["The router's auxiliary loss is off."]
    coefficient = getattr(text, "router_aux_loss_coef", getattr(text, "aux_loss_coef", None))
    weight = "" if coefficient is None else f", with the coefficient {coefficient:g}"
    return {"output_router_logits": True}, [
        f"The router's auxiliary loss is on{weight}. router_loss=false turns it off."
    ]
