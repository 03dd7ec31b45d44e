"""The one options object behind `parallelize(...)`, `enable(...)` and the DeepSpeed block."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

Route = Literal["direct", "neighbour"]
Outputs = Literal["auto", "whole", "sharded"]


class OptionArguments(TypedDict, total=False):
    """The options, as keyword arguments. Each changes speed, memory or patience, and none changes the loss.

    Attributes:
        route: "direct" (the default) fetches K/V straight from the rank that owns them. "neighbour"
            passes them from rank p to rank p + 1, for networks where only neighbours are fast.
        head_parallel: This many consecutive ranks trade tokens for heads (Ulysses), and the ring runs
            between such groups. It must divide cp and the query heads, and divide or be a multiple of
            the K/V heads. The default is 1.
        expert_parallel: This many consecutive ranks of dp x cp hold different experts, and tokens travel to
            them. It needs FSDP, and must divide the experts and the ranks that share the weights. The default is 1.
        kernel: The name of an attention kernel to insist on. The default, "auto", takes the fastest
            one that supports the call.
        keep_attention: Under gradient checkpointing, keep attention's output, so that the ring runs
            forward once and not twice. It costs one more hidden state per layer. The default is True.
        tile_tokens: Run MLPs and norms on this many tokens at a time. The default, 0, is all at once.
        tile_kv_heads: Run attention on this many K/V heads at a time. The default, 0, is all at once.
        offload: Keep gradient checkpoints, and attention's kept outputs, in host memory until the
            backward. The default is False.
        share_prefixes: Compute the tokens that several rows begin with, such as a prompt, once. The default is True.
        skip_padding: Promise that your code ignores the outputs at padded positions, so that they need not be
            computed. They then have other values, and a loss that depends on them is refused in the backward.
            The default, False, skips padding only where no code of yours gets outputs there.
        outputs: "sharded" returns logits and hidden states that have their whole shape and behave as whole
            tensors, while each rank holds only its own tokens. All ranks of a ring must then use them alike.
            "whole" returns plain tensors. The default, "auto", shards them only under a stock Trainer, and
            where whole logits cannot fit the device.
        timeout: Seconds that a rank waits for another before it ends the job. The default is 600.
    """

    route: Route
    head_parallel: int
    expert_parallel: int
    kernel: str
    keep_attention: bool
    tile_tokens: int
    tile_kv_heads: int
    offload: bool
    share_prefixes: bool
    outputs: Outputs
    timeout: int
    skip_padding: bool


@dataclass(frozen=True)
class Options:
    """The options, checked and with their defaults filled in. `OptionArguments` explains each one."""

    route: Route = "direct"
    head_parallel: int = 1
    expert_parallel: int = 1
    kernel: str = "auto"
    keep_attention: bool = True
    tile_tokens: int = 0
    tile_kv_heads: int = 0
    offload: bool = False
    share_prefixes: bool = True
    outputs: Outputs = "auto"
    timeout: int = 600
    skip_padding: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), type(field.default)
            if type(value) is not kind:
                raise ValueError(f"{field.name} must be of type {kind.__name__}, not {value!r}.")
            if isinstance(value, int) and kind is int and value < (least := min(1, getattr(Options, field.name))):
                raise ValueError(f"{field.name} must be at least {least}, not {value}.")
        if self.route not in ("direct", "neighbour"):
            raise ValueError(f'route must be "direct" or "neighbour", not {self.route!r}.')
        if self.outputs not in ("auto", "whole", "sharded"):
            raise ValueError(f'outputs must be "auto", "whole" or "sharded", not {self.outputs!r}.')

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
