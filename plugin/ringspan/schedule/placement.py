"""Giving each document a sub-ring that is no larger than balance needs.

A document that is cut over n ranks sends its K/V up to n - 1 times, so the smaller its sub-ring the better. The
search goes from the whole ring down. A sub-ring deals its documents to the sub-rings inside it. It keeps for itself
the fewest of the longest that let the rest come out even, in both tokens and attention's work:

    cp = 4, lengths 16, 8, 8, 2, 2, 2, 2       rank   0   1   2   3
                                                    |       16      |
                                                    |   8   |   8   |
                                                    | 2 | 2 | 2 | 2 |
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ringspan.schedule.sub_rings import branching

_TOLERATED_IMBALANCE = 0.02  # the busiest rank over the mean
_LOTS_PER_PART = 4  # short documents are dealt in lots, so small that what is left makes this many for each part


class SubRing(NamedTuple):
    first: int  # its lowest rank
    ranks: int


class _Load(NamedTuple):
    tokens: float
    work: float  # the sum of the documents' squared lengths


def place(lengths: Sequence[int], cp: int, sub_rings: bool = True) -> list[SubRing]:
    """The sub-ring of each document. A sub-ring of one rank holds its documents whole."""
    homes = [SubRing(0, 1)] * len(lengths)
    mean = _Load(sum(lengths) / cp, sum(length * length for length in lengths) / cp)
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    # A third of the tolerance is given out size by size, so that the large sub-rings cannot use it all up.
    at_first, slack = (
        1 + _TOLERATED_IMBALANCE * 2 / 3,
        _TOLERATED_IMBALANCE / 3 / (len(branching(cp)) if sub_rings and cp > 1 else 1),
    )
    room = _Load(at_first * mean.tokens, at_first * mean.work)

    # Each sub-ring that has yet to deal: its documents, and the room that each of its ranks has left.
    dealers = [(SubRing(0, cp), [doc for doc in longest_first if lengths[doc]], room)]
    while dealers:
        ring, docs, room = dealers.pop()
        kept = len(docs)
        if ring.ranks > 1 and docs:
            parts = branching(ring.ranks)[-1] if sub_rings else ring.ranks
            room = _Load(room.tokens + slack * mean.tokens, room.work + slack * mean.work)
            kept, hands, room = _keep_and_deal([lengths[doc] for doc in docs], ring.ranks, parts, room)
            for part, hand in enumerate(hands):
                inner = SubRing(ring.first + part * ring.ranks // parts, ring.ranks // parts)
                dealers.append((inner, [doc for lot in hand for doc in docs[lot]], room))
        for doc in docs[:kept]:
            homes[doc] = ring
    return homes


class _Documents:
    """Lengths, longest first, with running sums that give the load of any slice at once."""

    def __init__(self, lengths: list[int]) -> None:
        self.count = len(lengths)
        self._tokens = [0, *accumulate(lengths)]
        self._work = [0, *accumulate([length * length for length in lengths])]

    def load(self, start: int, stop: int) -> tuple[int, int]:
        return self._tokens[stop] - self._tokens[start], self._work[stop] - self._work[start]

    def lots(self, start: int, fraction: int) -> Iterator[slice]:
        """Those from `start` on, in lots of up to 1 / `fraction` of what is left. One by one would be slow."""
        tokens, work = self._tokens, self._work
        while start < self.count:
            by_tokens = bisect_right(tokens, tokens[start] + (tokens[-1] - tokens[start]) // fraction, start)
            by_work = bisect_right(work, work[start] + (work[-1] - work[start]) // fraction, start)
            stop = max(start + 1, min(by_tokens, by_work) - 1)
            yield slice(start, stop)
            start = stop


def _keep_and_deal(lengths: list[int], ranks: int, parts: int, room: _Load) -> tuple[int, list[list[slice]], _Load]:
    """How many documents a sub-ring keeps, what each of its parts gets, and the room that a rank then has for that."""
    documents, kept = _Documents(lengths), 0
    while True:
        tokens, work = documents.load(0, kept)
        left = _Load(room.tokens - tokens / ranks, room.work - work / ranks)
        hands = _deal(documents, kept, parts, _Load(left.tokens * ranks / parts, left.work * ranks / parts))
        if hands is not None:  # at the latest, when nothing is left to deal
            return kept, hands, left
        kept = min(documents.count, kept + 1 + kept // (2 * parts))


def _deal(documents: _Documents, start: int, parts: int, room: _Load) -> list[list[slice]] | None:
    """Give each lot to the part that is furthest behind. None if that overfills a part's `room`.

    A lag counts for more the less is left to make up for it. So long documents, which have most of the work, even
    that out, and short ones even out the tokens.
    """
    hands: list[list[slice]] = [[] for _ in range(parts)]
    tokens, work = [0] * parts, [0] * parts
    tokens_left, work_left = documents.load(start, documents.count)
    spare_tokens, spare_work = _TOLERATED_IMBALANCE * room.tokens, _TOLERATED_IMBALANCE * room.work
    for lot in documents.lots(start, _LOTS_PER_PART * parts):
        lot_tokens, lot_work = documents.load(lot.start, lot.stop)
        per_token, per_work = lot_tokens / (tokens_left + spare_tokens) ** 2, lot_work / (work_left + spare_work) ** 2
        fullness = [per_token * held + per_work * busy for held, busy in zip(tokens, work, strict=True)]
        part = fullness.index(min(fullness))
        hands[part].append(lot)
        tokens[part] += lot_tokens
        work[part] += lot_work
        if tokens[part] > room.tokens or work[part] > room.work:
            return None
        tokens_left, work_left = tokens_left - lot_tokens, work_left - lot_work
    return hands
