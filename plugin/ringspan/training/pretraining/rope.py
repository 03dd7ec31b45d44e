"""Scaling a model's rotary position embedding (RoPE), and how far the model then reaches.

As in transformers, a factor counts from the length that the model had before any scaling. So a new factor, or a new
type, replaces the old one and does not multiply it:

    an 8K model  default                 |--8K--|
                 yarn, factor 2          |--8K--|------|
                 then yarn, factor 4     |--8K--|------|------|------|
"""

import copy
import math
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Parameters = dict[str, Any]

_ORIGINAL = "original_max_position_embeddings"
_WINDOWED = "sliding_attention", "main"  # the keys of `rope_parameters` for sliding-window layers
# For each rope_type, the keys that it needs and those that it may have.
_KEYS = {
    "default": ("", ""),
    "linear": ("factor", ""),
    "dynamic": ("factor", ""),
    "proportional": ("", "factor"),
    "yarn": ("factor", f"{_ORIGINAL} attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
    "llama3": ("factor low_freq_factor high_freq_factor", _ORIGINAL),
    "longrope": ("short_factor long_factor", f"{_ORIGINAL} factor attention_factor"),
}
_SCALING_KEYS = {key for keys in _KEYS.values() for key in " ".join(keys).split()}


@dataclass(frozen=True)
class Reach:
    """The positions whose angles the model has been trained on, or that its RoPE maps onto those."""

    length: float  # before any scaling
    factor: float
    gain: float = 1.0  # from a raised base

    @property
    def tokens(self) -> int:
        return round(self.length * self.factor * self.gain)

    def factor_for(self, tokens: int) -> float:
        """Return the least scaling factor that covers this sequence length, rounded up to two decimals."""
        return math.ceil(round(100 * tokens / (self.length * self.gain), 6)) / 100


class Rope:
    """The RoPE of a text model's config, which it changes in place. Some models have one for each type of layer."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._reaches = {layers: self._claimed(self._parameters(layers)) for layers in self._all_layers()}

    @property
    def reach(self) -> int:
        """The context length in tokens, of the layers that attend to the full sequence."""
        return self._reaches[self._shortest()].tokens

    def describe(self) -> str:
        parameters, reach = self._parameters(layers := self._shortest()), self._reaches[layers]
        factor = "" if parameters["rope_type"] == "default" else f", factor {reach.factor:g}"
        settings = f"{parameters['rope_type']}{factor}, base {parameters['rope_theta']:,.0f}"
        where = f" in the {layers} layers" if layers else ""
        return f"RoPE{where} ({settings}) reaches {'about ' * (reach.gain != 1)}{reach.tokens:,} tokens."

    def remedy_for(self, tokens: int) -> str:
        """Name the setting with which the model would cover this sequence length."""
        kind, reach = self._parameters(layers := self._shortest())["rope_type"], self._reaches[layers]
        if kind == "longrope":
            return f"It needs a long_factor that rises to {reach.factor_for(tokens):g}."
        scaling = f"rope_type: {'yarn' if kind == 'default' else kind}, factor: {reach.factor_for(tokens):g}"
        return f"It needs a factor of at least {reach.factor_for(tokens):g}, as in 'rope_scaling={{{scaling}}}'."

    def scale(self, scaling: Parameters, seq_len: int) -> None:
        """Apply `rope_scaling`: to the layers that see the whole row, or to the types of layer that it names."""
        for layers, changes in self._by_layers(scaling).items():
            old = dict(self._parameters(layers))
            new = self._changed(old, changes, self._reaches[layers], seq_len)
            self._reaches[layers] = self._reach_after(old, new, self._reaches[layers])
            if new["rope_type"] == "dynamic" != old["rope_type"]:  # it scales by how far a row exceeds this
                self._config.max_position_embeddings = round(self._reaches[layers].length)
            self._parameters(layers).clear()
            self._parameters(layers).update(new)
        self._check_with_transformers(seq_len)

    def merge(self, scaling: Parameters, seq_len: int) -> None:
        """Apply `scaling` and `seq_len` as the first release did, so that a run it began keeps its frequencies."""
        if scaling:
            self._config.rope_parameters |= scaling
            self._config.standardize_rope_params()
            parameters = self._config.rope_parameters
            self._check_with_transformers(seq_len)
            self._reaches[None] = Reach(parameters.get(_ORIGINAL, self._reaches[None].length), self._factor(parameters))
        if scaling.get("rope_type") != "dynamic":
            self._config.max_position_embeddings = max(self._config.max_position_embeddings, seq_len)

    def lengthen(self, seq_len: int) -> None:
        """Note in the config that the model is trained on rows this long. No frequency changes by that."""
        every = [self._parameters(layers) for layers in self._reaches]
        if seq_len > self._config.max_position_embeddings and all(each["rope_type"] != "dynamic" for each in every):
            for parameters in every:
                if _ORIGINAL in parameters and parameters.get("factor") is None:  # transformers would derive it anew
                    parameters["factor"] = self._config.max_position_embeddings / parameters[_ORIGINAL]
            self._config.max_position_embeddings = seq_len

    def note_training(self, seq_len: int) -> None:
        """Record that a stage trained on this sequence length, so the model reaches at least that far."""
        for layers, reach in self._reaches.items():
            if seq_len > reach.tokens:
                self._reaches[layers] = replace(reach, length=seq_len / (reach.factor * reach.gain))

    def _all_layers(self) -> list[str | None]:
        """The types of layer with a RoPE of their own, or None for one that all share."""
        named = [name for name, value in self._config.rope_parameters.items() if isinstance(value, dict)]
        used = [name for name in named if name in (getattr(self._config, "layer_types", None) or ())]
        return [*(used or named)] or [None]

    def _long_layers(self) -> list[str | None]:
        """The layer types without a sliding window. A window meets no longer distances in a longer sequence."""
        return [layers for layers in self._reaches if layers not in _WINDOWED] or list(self._reaches)

    def _shortest(self) -> str | None:
        return min(self._long_layers(), key=lambda layers: self._reaches[layers].tokens)

    def _parameters(self, layers: str | None) -> Parameters:
        return self._config.rope_parameters[layers] if layers else self._config.rope_parameters

    def _by_layers(self, scaling: Parameters) -> dict[str | None, Parameters]:
        named: dict[str | None, Parameters] = {name: x for name, x in scaling.items() if isinstance(x, dict)}
        if not named:
            return dict.fromkeys(self._long_layers(), scaling)
        if None in self._reaches:
            raise ValueError(f"all layers of this model share one RoPE, so leave {next(iter(named))!r} out.")
        for name in sorted(scaling.keys() - (named.keys() & self._reaches.keys())):
            raise ValueError(f"{name!r} is not a layer type of this model. Its types are {list(self._reaches)}.")
        return named

    def _factor(self, parameters: Parameters) -> float:
        """How many times as slowly the slowest channels turn as without scaling."""
        if parameters["rope_type"] == "longrope":  # whose `factor` only sharpens the attention
            return max(parameters["long_factor"])
        if parameters["rope_type"] == "yarn" and parameters.get("factor") is None:
            return self._config.max_position_embeddings / parameters[_ORIGINAL]
        return 1 if parameters["rope_type"] == "default" else parameters.get("factor", 1)

    def _claimed(self, parameters: Parameters) -> Reach:
        """What a config says of itself. With YaRN, it often has a shorter max_position_embeddings than its reach."""
        tokens, factor = self._config.max_position_embeddings, self._factor(parameters)
        if parameters["rope_type"] == "dynamic":
            return Reach(tokens, factor)
        return Reach(parameters[_ORIGINAL] if parameters["rope_type"] == "yarn" else tokens / factor, factor)

    def _changed(self, old: Parameters, changes: Parameters, reach: Reach, seq_len: int) -> Parameters:
        changes = dict(changes)
        if "type" in changes:  # the name in older configs, and on many model cards
            changes.setdefault("rope_type", changes.pop("type"))
        kind = changes.get("rope_type", old["rope_type"])
        if kind not in list(_KEYS):
            raise ValueError(f"there is no rope_type {kind!r}. {_hint(str(kind), list(_KEYS))}")
        needed, optional = (keys.split() for keys in _KEYS[kind])
        stale = {"type"} | (set() if kind == old["rope_type"] else _SCALING_KEYS)
        kept = {name: value for name, value in old.items() if name not in stale}
        known = sorted({*needed, *optional, *kept, *(self._config.ignore_keys_at_rope_validation or ())})
        for name, value in changes.items():
            _check_entry(kind, name, value, known)
        new = kept | changes
        for name in needed:
            if name not in new:
                raise ValueError(f"rope_type {kind} needs {name}.")
        if _ORIGINAL in optional:
            unscaled = self._config.max_position_embeddings if old["rope_type"] == "default" else round(reach.length)
            new.setdefault(_ORIGINAL, old.get(_ORIGINAL, unscaled))
        if kind == "longrope" != old["rope_type"]:
            new.setdefault("factor", max(seq_len, self._config.max_position_embeddings) / new[_ORIGINAL])
        return new

    def _reach_after(self, old: Parameters, new: Parameters, before: Reach) -> Reach:
        length, is_new_type = before.length, new["rope_type"] != old["rope_type"]
        if is_new_type or new.get(_ORIGINAL) != old.get(_ORIGINAL):
            length = min(length, old.get(_ORIGINAL, length), new.get(_ORIGINAL, length))
        # The slowest of a head's d rotating channels turns by base ** -((d - 2) / d) for each token.
        channels = self._head_dim() * new.get("partial_rotary_factor", 1)
        gain = (new["rope_theta"] / old["rope_theta"]) ** (1 - 2 / max(channels, 4))
        after = Reach(length, self._factor(new), before.gain * gain)

        loses = after.tokens <= before.tokens if is_new_type else after.factor < before.factor or length < before.length
        if old["rope_type"] != "default" and loses and after.tokens <= before.tokens:
            doubling = f"factor: {after.factor_for(2 * before.tokens):g}"
            other_way = f", keep its own type with {{factor: {2 * before.factor:g}}}" * is_new_type
            raise ValueError(
                f"the model's RoPE is already scaled ({old['rope_type']}, factor {before.factor:g}) and reaches "
                f"{before.tokens:,} tokens. The new scaling replaces that one and counts from {length:,.0f} tokens, so "
                f"it would reach only {after.tokens:,}. To double the reach, set {doubling}{other_way}, or raise "
                "rope_theta alone. To shorten it on purpose, set rope_parameters under `config`."
            )
        return after

    def _head_dim(self) -> int:
        values = self._config.to_dict()  # a config with a head_dim for each layer refuses to give it as an attribute
        return values.get("head_dim") or self._config.hidden_size // self._config.num_attention_heads

    def _check_with_transformers(self, seq_len: int) -> None:
        """Check that the export loads with these parameters: some config classes read "yarn" as longrope."""
        # With the length of the stage before, transformers would warn that YaRN's factor does not fit it.
        length = {"max_position_embeddings": max(seq_len, self._config.max_position_embeddings)}
        try:
            reloaded = type(self._config).from_dict(copy.deepcopy(self._config.to_dict()) | length)
            for layers in self._reaches:
                if compute := ROPE_INIT_FUNCTIONS.get(self._parameters(layers)["rope_type"]):
                    compute(reloaded, seq_len=2**40, layer_type=layers)  # longrope has other factors for long rows
                    compute(reloaded, layer_type=layers)
        except Exception as error:  # a config is checked by its own class, which may raise anything
            cause = " ".join(str(error).split())
            raise ValueError(f"transformers does not accept it for {self._config.model_type}: {cause}") from error
        if reloaded.rope_parameters != self._config.rope_parameters:
            raise ValueError(f"{self._config.model_type} would read it back as {reloaded.rope_parameters}.")


def _check_entry(kind: str, name: str, value: Any, known: list[str]) -> None:
    if name not in known:
        is_of_another_type = name in _SCALING_KEYS
        hint = "Name a rope_type that has one, such as yarn." if kind == "default" and is_of_another_type else None
        raise ValueError(f"rope_type {kind} has no {name!r} in this model. {hint or _hint(name, known)}")
    if name in _SCALING_KEYS - {"truncate"} or name in ("rope_theta", "partial_rotary_factor"):
        is_list = name in ("short_factor", "long_factor")
        numbers: list[Any] = value if is_list and isinstance(value, list) and value else [None if is_list else value]
        least = 1 if name in ("factor", "rope_theta", _ORIGINAL) else 0
        if not all(type(x) in (int, float) and least <= x < math.inf and (x or "mscale" in name) for x in numbers):
            expected = "a list of positive numbers" if is_list else f"a number {'from 1 up' if least else 'above 0'}"
            raise ValueError(f"{name} must be {expected}, not {value!r}.")


def _hint(name: str, known: list[str]) -> str:
    close = get_close_matches(name, known, n=1) or [each for each in known if name in each]
    return f"Write {close[0]!r}." if close else f"It takes {', '.join(known)}."
