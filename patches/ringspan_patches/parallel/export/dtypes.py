"""Exporting in another dtype: each tensor gets the one that `from_pretrained(dtype=...)` would give it."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import undoing_draws
from ringspan.nn.weights import local_part

_FLOATS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}


def parse_dtype(given: Any) -> torch.dtype | None:
    if given is None or given in _FLOATS.values():
        return given
    if isinstance(given, str) and given in _FLOATS:
        return _FLOATS[given]
    raise ValueError(f"dtype must be one of {', '.join(_FLOATS)}, as a name or a torch dtype, not {given!r}.")


def stored_dtypes(model: Any, current: Mapping[str, torch.dtype], dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By name. transformers keeps a tensor in fp32 if the class lists it, or if its module always builds it so."""
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("A quantized model cannot be exported in another dtype. Leave `dtype` out.")
    listed = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    built = _built_in(model, dtype)

    def choose(name: str) -> torch.dtype:
        if current[name] not in _FLOATS.values():
            return current[name]
        if any(re.search(pattern, name) for pattern in listed):
            return torch.float32
        return built[name].dtype if name in built and built[name].is_floating_point() else dtype

    return {name: choose(name) for name in current}


def _built_in(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The state of an empty model of the library's own class, as a user's subclass may take other arguments."""
    kinds = (kind for kind in type(model).__mro__ if "__init__" in vars(kind))
    kind: Any = next(kind for kind in kinds if kind.__module__.startswith("transformers"))
    with torch.device("meta"), undoing_draws(torch.device("cpu")):
        return kind._from_config(copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager").state_dict()


def refuse_overflow(state: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> None:
    """Of this rank's shards. A value that is infinite already, such as an open bound, may stay so."""
    for name, tensor in state.items():
        if tensor.dtype != dtypes[name]:
            shard = local_part(tensor)
            if (lost := shard[shard.to(dtypes[name]).isinf() & shard.isfinite()]).numel():
                raise ValueError(
                    f"{name} holds {lost[0]:g}, which is too large for {dtypes[name]}. Nothing was saved. "
                    "Export in a dtype with a wider range."
                )


@contextmanager
def saved_with_dtype(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Inside, the model's `save_pretrained` writes a config that names `dtype`, and not the dtype of the weights."""
    config = model.config

    def save_config(*args: Any, **kwargs: Any) -> None:
        _with_dtype(config, dtype).save_pretrained(*args, **kwargs)

    with swapped(config, "save_pretrained", save_config):
        yield


def _with_dtype(config: Any, dtype: torch.dtype) -> Any:
    """A copy that names `dtype`, also in its parts, such as the text model's config."""
    config = copy.copy(config)
    vars(config).pop("save_pretrained", None)
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            setattr(config, name, _with_dtype(part, dtype))
    return config
