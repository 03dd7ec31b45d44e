"""Finding the n-th document within a range of lengths, for upsampling, with no list of those documents.

One pass counts each tier's members before each *group* of documents. A look-up then reads one group's edges again.

lengths              9 2 8 3 | 7 1 2 2 | 9 9 4 6
5 and more, before   0         2         3         6        member 4 is the second such document of the third group
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ringspan.training.tokens.edges import CHUNK, EDGES_IN_BLOCK, Edges

_MOST_COUNTS = 1 << 21  # 16 MB. Beyond that the groups grow, and the memory does not.
_ENDLESS = 2**63 - 1


@dataclass(frozen=True)
class Tier:
    """The documents that share an upsampling factor."""

    edges: Edges
    lengths: range
    factor: float
    tokens: int  # of the members, each counted once
    group: int  # documents
    members_before: np.ndarray  # [groups + 1]

    @property
    def members(self) -> int:
        return int(self.members_before[-1])

    @property
    def entries(self) -> int:
        """How many documents of this tier an epoch has, with repeats."""
        return max(1, round(self.factor * self.members))

    def locate(self, members: np.ndarray) -> np.ndarray:
        """[2, members]: the start and the length of each. They are numbered in the order of the file."""
        order, found = members.argsort(), np.empty((2, len(members)), np.int64)
        groups = self.members_before.searchsorted(members[order], "right") - 1
        in_group = members[order] - self.members_before[groups]
        for some, edges, firsts in self.edges.near(groups * self.group, self.group):
            inside = _within(np.diff(edges), self.lengths)
            places = inside[inside.searchsorted(firsts) + in_group[some]]
            found[:, order[some]] = edges[places], edges[places + 1] - edges[places]
        return found


def make_tiers(edges: Edges, upsample: Mapping[int, float]) -> list[Tier]:
    """A document has the factor of the greatest least length that it reaches, or else 1. Unused tiers are left out."""
    bounds = [min(least, _ENDLESS) for least in upsample]
    group = EDGES_IN_BLOCK * -(-edges.documents * (len(bounds) + 1) // (EDGES_IN_BLOCK * _MOST_COUNTS))
    groups, step = -(-edges.documents // group), group * max(1, CHUNK // group)
    # At first, row r counts all documents that reach tier r's least length. Row 0 needs no look at them.
    before, tokens = np.zeros((len(bounds) + 1, groups + 1), np.int64), [edges.end - edges.start] + [0] * len(bounds)
    before[0] = np.minimum(np.arange(groups + 1) * group, edges.documents)
    for first in range(0, edges.documents, step):
        sizes = np.diff(edges.read([(first, step)]))
        ends = np.arange(group, len(sizes) + group, group)
        for row, least in enumerate(bounds, 1):
            reaching = np.flatnonzero(sizes >= least)
            counts = before[row, first // group :]
            counts[1 : len(ends) + 1] = counts[0] + reaching.searchsorted(ends)
            tokens[row] += int(sizes[reaching].sum())
    for row in range(len(bounds)):
        before[row] -= before[row + 1]
        tokens[row] -= tokens[row + 1]
    lengths = map(range, [0, *bounds], [*bounds, _ENDLESS])
    tiers = zip(lengths, [1.0, *upsample.values()], tokens, before, strict=True)
    return [
        Tier(edges, span, factor, total, group, counts) for span, factor, total, counts in tiers if factor and total
    ]


def _within(sizes: np.ndarray, lengths: range) -> np.ndarray:
    return np.flatnonzero((sizes >= lengths.start) & (sizes < lengths.stop))
