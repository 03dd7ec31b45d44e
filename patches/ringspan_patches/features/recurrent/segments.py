"""The stretches of tokens that a recurrence can run through without leaving a rank or starting anew.

A *segment* is what a run of the layout has of one span. Its *parent* is the segment that it goes on from:

    span      a a a a a a a a b b c c
    rank      0 0 1 1 1 1 0 0 0 0 1 1
    segment   0   1       2   3   4
    parent    -   0       1   -   -

Where spans share a prefix, a segment ends at each fork, and is the parent of several.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ringspan.schedule.layout import Layout
from ringspan.schedule.ranges import Ranges

NONE = -1  # in the place of a token or a segment


@dataclass(frozen=True, eq=False)
class Segments:
    """Those of all ranks, in the layout's order. All tensors are on the host, and the same on every rank."""

    starts: Tensor  # [segments]
    sizes: Tensor  # [segments]
    owners: Tensor  # [segments]
    follows: Tensor  # [segments]: the token that comes before each one in its span, or NONE
    last_tokens: Tensor  # [spans]

    @classmethod
    def of(cls, layout: Layout, spans: Sequence[int], sources: Ranges) -> "Segments":
        """`sources` says which of the layout's tokens stands for each token of the spans."""
        lengths = torch.tensor(spans, device="cpu")
        span_stops = lengths.cumsum(0)
        # Each span is a path through the layout. It has one leg, and one more for each fork that it takes.
        has_tokens = sources.sizes > 0
        legs = Ranges(sources.starts[has_tokens], sources.sizes[has_tokens]).picked(
            Ranges(span_stops - lengths, lengths)
        )
        stops, ends_a_span = legs.starts + legs.sizes, torch.isin(legs.sizes.cumsum(0), span_stops)

        edges = torch.cat([layout.starts, legs.starts, stops]).unique()
        starts = edges[:-1]
        follows = starts - 1
        follows[torch.searchsorted(starts, legs.starts)] = torch.where(ends_a_span, NONE, stops - 1).roll(1)
        owners = layout.owners[torch.searchsorted(layout.starts, starts, right=True) - 1]
        return cls(starts, edges.diff(), owners, follows, stops[ends_a_span] - 1)

    def holding(self, tokens: Tensor) -> Tensor:
        """The segment of each token. NONE stays NONE."""
        return torch.searchsorted(self.starts, tokens, right=True) - 1

    def before(self, tokens: Tensor) -> Tensor:
        """The token before each of these in its span, or NONE."""
        segment = self.holding(tokens)
        earlier = torch.where(tokens == self.starts[segment], self.follows[segment], tokens - 1)
        return earlier.masked_fill(tokens == NONE, NONE)

    @cached_property
    def parents(self) -> Tensor:
        return self.holding(self.follows)

    @cached_property
    def are_linked(self) -> Tensor:
        """[segments]: whether each has a parent or is one. The others are whole spans."""
        has_parent = self.parents != NONE
        return has_parent.index_fill(0, self.parents[has_parent], True)
