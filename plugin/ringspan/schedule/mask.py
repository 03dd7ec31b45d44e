"""Which keys each query sees: one interval for each query, so that a mask costs tokens and not tokens squared.

Two causal documents, of 4 tokens and 2, with a window of 3:

    key       0 1 2 3 4 5    start  stop
    query 0   # . . . . .      0     1
          1   # # . . . .      0     2
          2   # # # . . .      0     3
          3   . # # # . .      1     4
          4   . . . . # .      4     5
          5   . . . . # #      4     6
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Mask:
    """Query i sees the keys start[i] <= j < stop[i].

    Plans rely on two rules: every query sees itself, and neither `start` nor `stop` ever falls along the row.
    """

    start: Tensor  # [tokens], int64 on the CPU
    stop: Tensor  # [tokens]

    @classmethod
    def documents(cls, doc_lengths: Sequence[int], causal: bool = True, window: int | None = None) -> "Mask":
        """Each token sees its own document, less than `window` tokens away."""
        lengths = torch.tensor(doc_lengths, device="cpu")
        ends = lengths.cumsum(0)
        next_token = torch.arange(1, int(ends[-1]) + 1, device="cpu")
        # Each document's length goes where it ends, so the running sum is each token's document's first index.
        start_moves = lengths.new_zeros(len(next_token) + 1).index_add_(0, ends, lengths)
        mask = cls(start_moves.cumsum_(0)[:-1], next_token if causal else ends.repeat_interleave(lengths))
        if window is None:
            return mask
        return mask & cls(next_token - window, next_token + (window - 1))

    def check(self) -> None:
        """Raise if a rule is broken, which would otherwise give wrong results or hang the ring."""
        query = torch.arange(len(self.start), device="cpu")
        broken = {
            "each query must see itself": (query < self.start) | (query >= self.stop),
            "start must never fall": self.start.diff(prepend=self.start[:1]) < 0,
            "stop must never fall": self.stop.diff(prepend=self.stop[:1]) < 0,
        }
        for rule, where in broken.items():
            if where.any():
                raise ValueError(f"In a Mask, {rule}, but query {int(where.nonzero()[0])} breaks that rule.")

    def __and__(self, other: "Mask") -> "Mask":
        """The keys that both masks show."""
        return Mask(self.start.maximum(other.start), self.stop.minimum(other.stop))

    def __or__(self, other: "Mask") -> "Mask":
        """The keys that either mask shows. Both intervals hold the query, so their union has no gap."""
        return Mask(self.start.minimum(other.start), self.stop.maximum(other.stop))
