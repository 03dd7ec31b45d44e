"""Reading "context_parallel" from a DeepSpeed config, which accepts and ignores any key that it does not know."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ringspan.errors import UnsupportedError
from ringspan.options import Options, Size, is_size
from ringspan_patches.integrations import size

KEY = "context_parallel"
_EXAMPLE = f'"{KEY}": {{"size": N}}'


@dataclass(frozen=True)
class Flag:
    size: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    is_dynamic: bool = False  # its size is then 1, because each rank has a batch of its own

    @classmethod
    def of(cls, size: Size, options: dict[str, Any] | None = None) -> "Flag":
        return cls(1 if size == "dynamic" else size, options or {}, size == "dynamic")

    @property
    def is_on(self) -> bool:
        return self.size > 1 or self.is_dynamic


def read_flag(config: Mapping[str, Any]) -> Flag:
    for path in _paths(config):
        if path != (KEY,) and _means_the_flag(path[-1]):
            raise ValueError(
                f'The DeepSpeed config has "{".".join(path)}", which would be ignored. '
                f"Write {_EXAMPLE} at its top level."
            )
    block = config.get(KEY, size.given())
    options = dict(block) if isinstance(block, Mapping) else {"size": block}
    cp = options.pop("size", None if size.given() == 1 else size.given())
    if not is_size(cp):
        raise ValueError(
            f'"{KEY}" in the DeepSpeed config is {block!r}. Write {_EXAMPLE}, with a whole number of at least 1 '
            'and no quotes around it, or "dynamic".'
        )
    Options.parse(options)
    flag = Flag.of(size.agree_with(cp, "the DeepSpeed config"), options)
    if flag.is_on:
        _refuse_conflicts(config)
    if flag.is_dynamic and autotp_size(config) > 1:
        raise UnsupportedError('Tensor parallelism needs a fixed cp. Give a size in place of "dynamic".')
    return flag


def join_switches(config: dict[str, Any], cp_size: int) -> Flag:
    """Reconcile DeepSpeed's config with accelerate's `cp_size`. If only that is set, write it into the config."""
    if cp_size > 1:
        config.setdefault(KEY, {"size": cp_size})
    flag = read_flag(config)
    if cp_size not in (1, flag.size):
        raise ValueError(
            f'accelerate\'s cp_size is {cp_size}, but "{KEY}" in the DeepSpeed config has size '
            f"{'dynamic' if flag.is_dynamic else flag.size}. "
            "Remove one of them, or make them equal."
        )
    return flag


def autotp_size(config: Mapping[str, Any]) -> int:
    return config.get("tensor_parallel", {}).get("autotp_size") or 1


def _paths(config: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in config.items():
        yield (str(key),)
        if isinstance(value, Mapping) and key != KEY:
            yield from ((str(key), *path) for path in _paths(value))


def _means_the_flag(key: str) -> bool:
    letters = re.sub("[^a-z]", "", key.lower())
    spellings = ["contextparallel", "contextparallelsize"]
    return (
        letters in ("cp", "cpsize")
        or "contextparallel" in letters
        or bool(get_close_matches(letters, spellings, 1, 0.8))
    )


def _refuse_conflicts(config: Mapping[str, Any]) -> None:
    sampling = config.get("data_efficiency", {}).get("data_sampling", {})
    conflicts = {
        "sequence_parallel_size": config.get("sequence_parallel_size", 1) != 1,
        "expert_parallel": config.get("expert_parallel", {}).get("autoep_size", 1) > 1,
        "elasticity": config.get("elasticity", {}).get("enabled"),
        "hybrid_engine": config.get("hybrid_engine", {}).get("enabled"),
        "data_sampling": sampling.get("enabled"),
    }
    for name in filter(conflicts.get, conflicts):
        ulysses = f' For Ulysses on the ring, write "head_parallel" in "{KEY}".' * name.startswith("sequence")
        raise UnsupportedError(f'"{KEY}" cannot be combined with "{name}". Remove one from the config.{ulysses}')
