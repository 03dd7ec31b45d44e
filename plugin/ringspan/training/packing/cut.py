"""packing="cut": each source's documents are laid end to end, and a row ends wherever it is full.

documents    a a a b b b b b c c d d d d d d
rows        |a a a b|b b b b|c c d d|d d d d|
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ringspan.training.packing.sources import Cursor, Piece, Row, Source, seed_of

_PREVIEWED_ROWS, _PREVIEWED_PIECES = 512, 1 << 16
LOOK_AHEAD = 4096  # entries that are looked up at once


class Tape:
    """One source's documents end to end, shuffled anew in each epoch."""

    def __init__(self, source: Source, number: int, seed: int) -> None:
        self.source, self.number, self.seed = source, number, seed
        self.cursor = Cursor()
        self._first_known = 0  # the entry that `_known` begins with
        self._known: list[Piece] = []

    def take(self, tokens: int) -> Row:
        (entry, offset, drawn), row, left = self.cursor, [], tokens
        while left:
            if not 0 <= entry - self._first_known < len(self._known):
                starts, sizes = self.look_up(entry)
                self._first_known = entry
                self._known = list(map(Piece, [self.number] * len(sizes), starts.tolist(), sizes.tolist()))
            piece = self._known[entry - self._first_known]
            unread = piece.size - offset
            if offset or unread > left:
                piece = Piece(self.number, piece.start + offset, min(unread, left))
            row.append(piece)
            entry, offset = (entry + 1, 0) if unread <= left else (entry, offset + left)
            left -= piece.size
        self.cursor = Cursor(entry, offset, drawn + tokens)
        return row

    def look_up(self, first: int) -> tuple[Tensor, Tensor]:
        """The starts and the lengths of some documents, from the entry `first` on."""
        return self.source.shuffled(first, LOOK_AHEAD, seed_of(self.seed, self.number))


class CutRows:
    """Endless rows, each from the source that is furthest behind its share of the tokens."""

    tape_type = Tape

    def __init__(self, sources: Sequence[Source], shares: Sequence[float], length: int, seed: int) -> None:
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
        """From a new stream without upsampling. Each source's last row may be short."""
        for tape in self._tapes:
            while left := tape.source.documents.tokens - tape.cursor.drawn:
                yield tape.take(min(left, self._length))
