"""Which keys each query sees: one interval for each query, listed only where the pattern changes.

Two causal documents, of 6 tokens and 2, with a window of 3:

    key       0 1 2 3 4 5 6 7    start  stop
    query 0   # . . . . . . .      0     1
          1   # # . . . . . .
          2   # # # . . . . .      0     3
          3   . # # # . . . .
          4   . . # # # . . .
          5   . . . # # # . .      3     6
          6   . . . . . . # .      6     7
          7   . . . . . . # #      6     8

From one listed query to the next, each edge is flat or rises by one key with each query. Only between two
neighbouring queries may it jump. So a mask costs documents, and not tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.ranges import Ranges


@dataclass(frozen=True, eq=False)
class CommonKeys:
    """Keys that are no tokens of the row, such as summaries of it. Every rank has them all, after its own keys."""

    count: int
    start: Tensor  # [tokens]: each query sees those from `start` up to `stop`, which never fall
    stop: Tensor


@dataclass(frozen=True, eq=False)
class Mask:
    """Query i sees the keys start <= j < stop.

    A model's masks keep two rules: every query sees itself, and neither `start` nor `stop` ever falls along the row.
    `&` and `|` rely on them. A plan does not.
    """

    queries: Tensor  # [listed], int64 on the CPU: rising, from the row's first token to its last
    start: Tensor  # [listed]
    stop: Tensor  # [listed]
    # More keys that the same queries see, such as a shared prefix. These intervals may be empty, and may fall.
    others: tuple["Mask", ...] = ()
    irregular: tuple["Mask", ...] = ()  # the same, for keys about which a kernel must ask a mask_mod or score_mod
    common: CommonKeys | None = None

    @classmethod
    def documents(cls, doc_lengths: Sequence[int], causal: bool = True, window: int | None = None) -> "Mask":
        """Each token sees its own document, less than `window` tokens away."""
        lengths = torch.tensor(doc_lengths, device="cpu")
        lengths = lengths[lengths > 0]
        ends = lengths.cumsum(0)
        queries = torch.stack([ends - lengths, ends - 1], dim=1).flatten().unique_consecutive()
        doc = torch.searchsorted(ends, queries, right=True)
        mask = cls(queries, (ends - lengths)[doc], queries + 1 if causal else ends[doc])
        return mask if window is None else mask & cls.band(int(ends[-1]), window - 1, window - 1)

    @classmethod
    def band(cls, tokens: int, before: int, after: int) -> "Mask":
        """Each token sees `before` earlier tokens and `after` later ones. Clip it to the documents with `&`."""
        queries = torch.tensor([0, tokens - 1], device="cpu").unique()
        return cls(queries, queries - min(before, tokens), queries + 1 + min(after, tokens))

    @classmethod
    def of_each_query(cls, start: Tensor, stop: Tensor) -> "Mask":
        """From edges that are [tokens]. It is the easy way to write a mask, and costs a few passes over the row."""
        slopes = torch.stack([start.diff(), stop.diff()])
        goes_straight_on = ((slopes.diff() == 0) & (slopes[:, 1:] >= 0) & (slopes[:, 1:] <= 1)).all(0)
        queries = pad(~goes_straight_on, (1, 1), value=True)[: len(start)].nonzero()[:, 0]
        return cls(queries, start[queries], stop[queries])

    def at(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """`start` and `stop` of any queries."""
        listed = torch.searchsorted(self.queries, queries, right=True) - 1
        following, distance = (listed + 1).clamp_(max=len(self.queries) - 1), queries - self.queries[listed]
        start, stop = (edge[listed] + distance * (edge[following] > edge[listed]) for edge in (self.start, self.stop))
        return start, stop

    def crossings(self, keys: Tensor) -> Tensor:
        """The queries, in no order, where an edge reaches one of these sorted keys between two listed ones.

        In the diagram above, `stop` reaches 5 at query 4, which is 2 past the listed query whose `stop` is 3.
        """
        edges = torch.stack([self.start, self.stop])
        first = torch.searchsorted(keys, edges, right=True)[:, :-1]
        passed = (torch.searchsorted(keys, edges)[:, 1:] - first).clamp_(min=0) * (self.queries.diff() > 1)
        key = keys[Ranges(first.flatten(), passed.flatten()).expanded()]
        return key + (self.queries - edges)[:, :-1].flatten().repeat_interleave(passed.flatten())

    def broken_rule(self) -> str | None:
        """A mask that breaks one would give wrong results or hang the ring."""
        broken = {
            "each query must see itself": (self.queries < self.start) | (self.queries >= self.stop),
            "start must never fall": self.start.diff(prepend=self.start[:1]) < 0,
            "stop must never fall": self.stop.diff(prepend=self.stop[:1]) < 0,
        }
        for rule, where in broken.items():
            if where.any():
                return f"{rule}, but query {int(self.queries[where][0])} breaks that rule"
        return None

    def __and__(self, other: "Mask") -> "Mask":
        """The keys that both masks show."""
        return self._combined(other, torch.maximum, torch.minimum)

    def __or__(self, other: "Mask") -> "Mask":
        """The keys that either mask shows. Both intervals hold the query, so their union has no gap."""
        return self._combined(other, torch.minimum, torch.maximum)

    def _combined(
        self, other: "Mask", choose_start: Callable[..., Tensor], choose_stop: Callable[..., Tensor]
    ) -> "Mask":
        queries = torch.cat([self.queries, other.queries]).unique()
        edges = self.at(queries), other.at(queries)
        # Where a rising edge overtakes a flat one, the result bends, so that query must be listed too.
        gaps = [(ours - theirs).abs() for ours, theirs in zip(*edges, strict=True)]
        meetings = [(queries + gap)[:-1][gap[:-1] < queries.diff()] for gap in gaps]
        if any(map(len, meetings)):
            queries = torch.cat([queries, *meetings]).unique()
            edges = self.at(queries), other.at(queries)
        (start, stop), (other_start, other_stop) = edges
        return Mask(queries, choose_start(start, other_start), choose_stop(stop, other_stop))
