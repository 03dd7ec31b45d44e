"""Which keys each query sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Mask:
    """Query i sees keys start[i] <= j < stop[i]. It always sees itself, and neither edge ever falls."""

    start: Tensor  # [tokens]
    stop: Tensor  # [tokens]

    @classmethod
    def documents(cls, doc_lengths: Sequence[int], causal: bool = True, window: int | None = None) -> "Mask":
        """Each token sees its own document, less than `window` tokens away."""
        lengths = torch.tensor(doc_lengths, device="cpu")
        ends = lengths.cumsum(0)
        after = torch.arange(1, int(ends[-1]) + 1, device="cpu")  # each token's successor
        start = lengths.new_zeros(len(after) + 1).index_add_(0, ends, lengths).cumsum_(0)[:-1]
        mask = cls(start, after if causal else ends.repeat_interleave(lengths))
        return mask if window is None else mask & cls(after - window, after + (window - 1))

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.start.maximum(other.start), self.stop.minimum(other.stop))

    def __or__(self, other: "Mask") -> "Mask":
        # Both intervals hold the query, so their union has no gap.
        return Mask(self.start.minimum(other.start), self.stop.maximum(other.stop))
