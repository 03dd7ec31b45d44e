"""The one options object behind `parallelize(...)`, `enable(...)` and the DeepSpeed block."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Literal

Route = Literal["direct", "neighbour"]


@dataclass(frozen=True)
class Options:
    """Every option changes speed, memory or patience. None changes the result."""

    # K/V come straight from their owner, or are passed from rank p to rank p+1.
    route: Route = "direct"
    # This many consecutive ranks trade tokens for heads; the ring runs between such groups.
    head_parallel: int = 1
    # A kernel's name, or "auto" for the fastest one that supports the call.
    kernel: str = "auto"
    # Keep attention's result across gradient checkpointing, so that the ring runs forward once.
    keep_attention: bool = True
    # MLPs and norms run on this many tokens at a time; 0 is all at once.
    tile_tokens: int = 0
    # Attention runs on this many K/V heads at a time; 0 is all at once.
    tile_kv_heads: int = 0
    # Gradient checkpoints, and attention's kept results, wait for the backward in host memory.
    offload: bool = False
    # Seconds that a rank waits for another before it ends the job.
    timeout: int = 600

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), type(field.default)
            if type(value) is not kind:
                raise ValueError(f"{field.name} must be of type {kind.__name__}, not {value!r}.")
            if isinstance(value, int) and kind is int and value < (least := min(1, getattr(Options, field.name))):
                raise ValueError(f"{field.name} must be at least {least}, not {value}.")
        if self.route not in ("direct", "neighbour"):
            raise ValueError(f'route must be "direct" or "neighbour", not {self.route!r}.')

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Options":
        """Build options from a user's keys, naming the nearest real key for a misspelt one."""
        known = [field.name for field in fields(cls)]
        for name in values:
            if name not in known:
                close = get_close_matches(name, known, n=1)
                hint = f"Write {close[0]!r}." if close else f"The options are {', '.join(known)}."
                raise ValueError(f"ringspan has no option {name!r}. {hint}")
        return cls(**values)
