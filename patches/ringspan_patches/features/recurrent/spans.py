"""Where a recurrence restarts, in the forms that its kernels take.

A *span* is a stretch of tokens that starts from an empty state: a row, or a document that cu_seq_lens_q marks.
A *pack* is the consecutive spans that one call of a kernel gets.

    tokens       a a a b b c c c c
    lengths      3     2   4
    cu_seqlens   0     3   5       9
    seq_idx      0 0 0 1 1 2 2 2 2
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ringspan.schedule.ranges import to_device

# A pack ends early rather than break a kernel that could run its spans one by one.
MAX_VALUES = 2**30  # in one input. Mamba-2 indexes in int32, and its states can be twice as large as its input.
# Two axes of a CUDA grid end at 65,535.
MAX_TOKENS = 2**21  # causal_conv1d has one entry there for every 64 tokens
MAX_SPANS = 500  # older versions of flash-linear-attention have one for each span and head, of up to 128 heads


@dataclass(frozen=True, eq=False)
class Pack:
    """Each tensor is made at its first use, without a wait for the device, and then serves all layers."""

    lengths: Sequence[int]
    device: torch.device
    _made: dict[Hashable, Tensor] = field(default_factory=dict, repr=False)

    @property
    def has_boundaries(self) -> bool:
        return len(self.lengths) > 1

    @cached_property
    def tokens(self) -> int:
        return sum(self.lengths)

    @cached_property
    def cu_seqlens_cpu(self) -> Tensor:
        """int64 [spans + 1]."""
        return torch.tensor([0, *accumulate(self.lengths)], device="cpu")

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return to_device(self.cu_seqlens_cpu, self.device)

    @cached_property
    def seq_idx(self) -> Tensor:
        """int32 [1, tokens]. Without `output_size`, torch would read the lengths back from the device."""
        return torch.repeat_interleave(self.cu_seqlens.diff().int(), output_size=self.tokens)[None]

    def once(self, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """`make(pack, *arguments)`."""
        if (make, arguments) not in self._made:
            self._made[make, arguments] = make(self, *arguments)
        return self._made[make, arguments]


class Spans:
    """Consecutive spans, or segments of spans, that go to a kernel."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = lengths, device
        self.tokens = sum(lengths)
        self._packs: dict[int, list[Pack]] = {}  # by their limit of tokens

    def packs(self, streams: Sequence[Tensor], together: bool) -> list[Pack]:
        """For a kernel's inputs [1, tokens, ...]. Only one that keeps spans apart may get them `together`."""
        return self.together(max(1, *(math.prod(x.shape[2:]) for x in streams))) if together else self.one_by_one()

    def one_by_one(self) -> list[Pack]:
        return self._packs_within(0)

    def together(self, values_per_token: int) -> list[Pack]:
        """As few packs as the kernels' limits allow, which is usually one."""
        return self._packs_within(min(MAX_VALUES // values_per_token, MAX_TOKENS))

    def _packs_within(self, max_tokens: int) -> list[Pack]:
        if max_tokens not in self._packs:
            self._packs[max_tokens] = [Pack(lengths, self._device) for lengths in _fill(self._lengths, max_tokens)]
        return self._packs[max_tokens]


def _fill(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Fill one pack after another. A span that is over the limit by itself gets a pack of its own."""
    pack: list[int] = []
    tokens = 0
    for length in lengths:
        if pack and (tokens + length > max_tokens or len(pack) == MAX_SPANS):
            yield pack
            pack, tokens = [], 0
        pack.append(length)
        tokens += length
    if pack:
        yield pack


def split_into(packs: Sequence[Pack], streams: Sequence[Tensor]) -> list[tuple[Pack, Sequence[Tensor]]]:
    """Each pack, with its part of the streams [1, tokens, ...]."""
    if len(packs) <= 1:  # splitting would copy each stream's gradient
        return [(pack, streams) for pack in packs]
    parts = (x.split([pack.tokens for pack in packs], dim=1) for x in streams)
    return [(pack, part) for pack, *part in zip(packs, *parts, strict=True)]


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim)
