"""packing="cut": each source's documents are laid end to end, and a row ends wherever it is full.

documents    a a a b b b b b c c d d d d d d
rows        |a a a b|b b b b|c c d d|d d d d|
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import sub
from typing import Any

import numpy as np
from torch import Tensor

from ringspan.training.packing.sources import Cursor, DocumentPiece, Row, ShuffledSource, seed_of

_PREVIEWED_ROWS, _PREVIEWED_PIECES = 512, 1 << 16
# Entries that are looked up at once. Few give the first batch soon, and many share the blocks that are read for them.
_FEWEST_AHEAD, _MOST_AHEAD = 1 << 12, 1 << 16


class Tape:
    """One source's documents end to end, shuffled anew in each epoch."""

    def __init__(self, source: ShuffledSource, number: int, seed: int) -> None:
        self.source, self.number, self.seed = source, number, seed
        self.cursor = Cursor()
        # The documents that have been looked up, from this entry on: their starts in the file, and edges on the tape.
        self._first_known, self._starts, self._edges = 0, np.empty(0, np.int64), np.zeros(1, np.int64)

    def take(self, tokens: int) -> Row:
        (entry, offset, drawn), left = self.cursor, tokens
        row: Row = []
        while left:
            if not 0 <= entry - self._first_known < len(self._starts):
                starts, sizes = self.look_up(entry, min(max(2 * len(self._starts), _FEWEST_AHEAD), _MOST_AHEAD))
                self._first_known, self._starts, self._edges = (
                    entry,
                    starts.numpy(),
                    np.append(0, sizes.numpy().cumsum()),
                )
            first = entry - self._first_known
            begin = int(self._edges[first]) + offset
            stop = min(begin + left, int(self._edges[-1]))
            last = int(self._edges.searchsorted(stop))  # the first document that begins at `stop` or later
            cuts, starts_in_file = self._edges[first : last + 1].tolist(), self._starts[first:last].tolist()
            starts_in_file[0] += offset
            offset = stop - cuts[-2] if stop < cuts[-1] else 0  # in the last document, if that goes on
            cuts[0], cuts[-1] = begin, stop
            row += map(DocumentPiece, repeat(self.number), starts_in_file, map(sub, cuts[1:], cuts))
            entry, left = entry + last - first - bool(offset), left - (stop - begin)
        self.cursor = Cursor(entry, offset, drawn + tokens)
        return row

    def look_up(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """The starts and the lengths of up to `count` documents, from the entry `first` on."""
        return self.source.shuffled(first, count, seed_of(self.seed, self.number))


class CutRows:
    """Endless rows, each from the source that is furthest behind its share of the tokens."""

    tape_type = Tape

    def __init__(self, sources: Sequence[ShuffledSource], shares: Sequence[float], length: int, seed: int) -> None:
        self._tapes: Sequence[Tape] = [self.tape_type(source, number, seed) for number, source in enumerate(sources)]
        self._shares, self._length = shares, length

    def __next__(self) -> Row:
        used = (tape for tape in self._tapes if self._shares[tape.number])
        behind = min(used, key=lambda tape: (tape.cursor.drawn + self._length / 2) / self._shares[tape.number])
        return behind.take(self._length)

    def place(self) -> dict[str, Any]:
        return {"cursors": [list(tape.cursor) for tape in self._tapes]}

    def seek(self, place: dict[str, Any]) -> None:
        for tape, cursor in zip(self._tapes, place["cursors"], strict=True):
            tape.cursor = Cursor(*cursor)

    def preview(self) -> list[Row]:
        """The next rows, which stay to be taken."""
        ahead = copy.copy(self)
        ahead._tapes = [copy.copy(tape) for tape in self._tapes]
        rows: list[Row] = []
        while len(rows) < _PREVIEWED_ROWS and sum(map(len, rows)) < _PREVIEWED_PIECES:
            rows.append(next(ahead))
        return rows

    def one_epoch(self) -> Iterator[Row]:
        """Yield one epoch of a new stream without upsampling. Each source's last sequence may be short."""
        for tape in self._tapes:
            while left := tape.source.documents.tokens - tape.cursor.drawn:
                yield tape.take(min(left, self._length))
