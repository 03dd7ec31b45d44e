"""The options of `parallelize`, `pipeline`, `enable`, `ringspan run --set` and DeepSpeed's "context_parallel" block.

`Options` is their only definition. `ringspan run --help` prints it, and docs/options.md is generated from it.
"""
# ruff: noqa: RUF009 (`_option` returns a dataclass field)

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Literal, TypedDict, TypeGuard, get_args

Route = Literal["direct", "neighbour"]
Outputs = Literal["auto", "whole", "sharded"]
Budget = float | Literal["auto"] | None

_CHOSEN_BY_MEMORY = "keep_attention", "tile_tokens", "tile_kv_heads", "offload"


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Options:
    route: Route = _option(
        "direct",
        'How keys and values travel. "direct" fetches them from the rank that holds them. "neighbour" passes them '
        "from rank to rank around the ring, for networks where only the links between neighbours are fast.",
    )
    head_parallel: int = _option(
        1,
        "The size of the Ulysses groups: consecutive ranks that exchange tokens for heads by all-to-all. The ring runs "
        "between the groups. It must divide cp and the query heads, and divide or be a multiple of the K/V heads. "
        "Try the GPUs of one node.",
    )
    expert_parallel: int = _option(
        1,
        "The number of consecutive ranks of dp x cp across which the experts are split. Tokens reach their experts by "
        "all-to-all. It needs FSDP2, and must divide the experts and the ranks that shard the weights.",
    )
    kernel: str = _option("auto", 'The attention kernel, by name. "auto" takes the fastest that supports the call.')
    memory: Budget = _option(
        None,
        "Choose for each batch the cheapest activation checkpointing, tiles and offload that fit. A number is the "
        'budget in GiB for each device, and "auto" is 90% of the device. It replaces the next four options.',
    )
    keep_attention: bool = _option(
        True,
        "Under activation checkpointing, save attention's output, so that the backward pass does not recompute it. "
        "It costs one more hidden state per layer.",
    )
    tile_tokens: int = _option(0, "Run MLPs and norms on this many tokens at a time. 0 turns tiling off.")
    tile_kv_heads: int = _option(0, "Run attention on this many K/V heads at a time. 0 turns tiling off.")
    offload: bool = _option(
        False, "Offload activation checkpoints and attention's saved outputs to host memory until the backward."
    )
    share_prefixes: bool = _option(True, "Compute a prefix that several sequences share, such as a prompt, only once.")
    outputs: Outputs = _option(
        "auto",
        '"sharded" returns logits and hidden states as sharded tensors: they have the full shape, and each rank stores '
        'its own tokens. All ranks of a ring must then run the same operations on them. "whole" returns plain tensors. '
        '"auto" shards them under a stock Trainer, if the full logits cannot fit the device, and if logits beside '
        "labels take 1 GiB or more.",
    )
    timeout: int = _option(
        600,
        "Seconds that a rank waits for another before it ends the job. If given, it applies to FSDP, DDP and ZeRO too.",
    )
    skip_padding: bool = _option(
        False,
        "Promise that your code ignores the outputs at padded positions, so that they need not be computed. They then "
        "have other values, and a loss that depends on them raises in the backward. Without it, padding is skipped "
        "only where your code gets no outputs there.",
    )

    def __post_init__(self) -> None:
        for option in (each for each in fields(self) if each.name != "memory"):
            name, value, kind = option.name, getattr(self, option.name), type(getattr(Options, option.name))
            if type(value) is not kind:
                raise ValueError(f"{name} must be of type {kind.__name__}, not {value!r}.")
            if kind is int and value < (least := min(1, getattr(Options, name))):
                raise ValueError(f"{name} must be at least {least}, not {value}.")
            if (choices := get_args(option.type)) and value not in choices:
                *others, last = (f'"{choice}"' for choice in choices)
                raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
        if self.memory is not None:
            self._check_memory()

    def _check_memory(self) -> None:
        budget: Any = self.memory
        if budget != "auto" and not (type(budget) in (int, float) and 0 < budget < math.inf):
            raise ValueError(f'memory must be "auto" or a number of GiB above 0, not {budget!r}.')
        if given := [name for name in _CHOSEN_BY_MEMORY if getattr(self, name) != getattr(Options, name)]:
            raise ValueError(f"memory={budget!r} chooses {given[0]} for each batch. Leave one of the two out.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Options":
        """Build options from a user's keys, naming the nearest real key for a misspelt one."""
        known = [option.name for option in fields(cls)]
        for name in values:
            if name not in known:
                close = get_close_matches(name, known, n=1)
                hint = f"Write {close[0]!r}." if close else f"The options are {', '.join(known)}."
                raise ValueError(f"ringspan has no option {name!r}. {hint}")
        return cls(**values)


def describe_options() -> str:
    """List each option with its default and its help text, wrapped for a terminal."""
    return "\n".join(
        f"  {option.name}={option.default}\n{textwrap.indent(textwrap.fill(option.metadata['help'], 74), ' ' * 6)}"
        for option in fields(Options)
    )


Options.__doc__ = f"The options and their defaults. None changes the loss or a gradient.\n\n{describe_options()}"


class OptionArguments(TypedDict, total=False):
    """The names and types of `Options`, for type checkers to check `**options`. A test keeps the two equal."""

    route: Route
    head_parallel: int
    expert_parallel: int
    kernel: str
    memory: Budget
    keep_attention: bool
    tile_tokens: int
    tile_kv_heads: int
    offload: bool
    share_prefixes: bool
    outputs: Outputs
    timeout: int
    skip_padding: bool


Size = int | Literal["dynamic"]  # of context parallelism


def is_size(value: object) -> TypeGuard[Size]:
    return value == "dynamic" or (type(value) is int and value >= 1)


def check_size(value: object) -> Size:
    if not is_size(value):
        raise ValueError(f'cp must be a whole number of at least 1, or "dynamic", not {value!r}.')
    return value
