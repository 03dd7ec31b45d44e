"""packing="whole": only a document that is longer than a row is cut, and the gaps that remain are padding.

documents    a a a b b b b b c c d d d
rows        |b b b b|a a a b|d d d .|c c . .|
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ringspan.training.packing.best_fit import Method, best_fit, closed_by_pairs, pack
from ringspan.training.packing.ordering import order_rows, read_long_documents_in_turn
from ringspan.training.packing.pieces import PieceTable
from ringspan.training.packing.remainders import spread_remainders
from ringspan.training.packing.shuffle import scrambled
from ringspan.training.packing.sources import Cursor, DocumentPiece, Row, ShuffledSource, seed_of
from ringspan.training.packing.windows import next_window


class WholeDocumentRows:
    """Endless rows, a window at a time. The place is the window's cursors and how many of its rows are used.

    A resume with another length packs what is left of the window again. The place then lists the earlier packings too.
    """

    methods: Sequence[Method] = best_fit, closed_by_pairs
    windows_may_shrink = True

    def __init__(self, sources: Sequence[ShuffledSource], shares: Sequence[float], length: int, seed: int) -> None:
        self._sources, self._shares, self._length, self._seed = sources, shares, length, seed
        self._cursors = [Cursor()] * len(sources)  # at the start of the window
        self._rows_before = 0
        self._earlier: list[tuple[int, int]] = []  # (length, rows used) of this window's earlier packings
        self._used = 0
        self._window: _Window | None = None  # packed when it is first needed

    def __next__(self) -> Row:
        window = self._packed()
        row = window.row(self._used)
        self._used += 1
        if self._used == len(window.rows):
            self._rows_before += sum(used for _, used in self._earlier) + self._used
            self._cursors, self._earlier, self._used, self._window = window.cursors_after, [], 0, None
        return row

    def place(self) -> dict[str, Any]:
        packings = [*self._earlier, *[(self._length, self._used)] * bool(self._used)]
        return {
            "cursors": list(map(list, self._cursors)),
            "rows before": self._rows_before,
            "packings": list(map(list, packings)),
        }

    def seek(self, place: dict[str, Any]) -> None:
        self._cursors, self._rows_before = [Cursor(*cursor) for cursor in place["cursors"]], place["rows before"]
        self._earlier, self._used, self._window = [(length, used) for length, used in place["packings"]], 0, None
        if self._earlier and self._earlier[-1][0] == self._length:
            self._used = self._earlier.pop()[1]

    def preview(self) -> list[Row]:
        """All rows of the present window, used or not."""
        window = self._packed()
        return [window.row(index) for index in range(len(window.rows))]

    def one_epoch(self) -> Iterator[Row]:
        """Yield one epoch of a new stream without weights or upsampling, whose sources all end in one window."""
        while any(cursor.entry < source.entries for cursor, source in zip(self._cursors, self._sources, strict=True)):
            yield next(self)

    def _packed(self) -> "_Window":
        if self._window is None:
            lengths = [*(length for length, _ in self._earlier), self._length]
            pieces, after = next_window(
                self._sources, self._shares, self._cursors, lengths[0], self._seed, self.windows_may_shrink
            )
            seed = seed_of(self._seed, *(cursor.drawn for cursor in self._cursors))
            rows_before = self._rows_before
            window = _Window(pieces, lengths[0], self.methods, rows_before, seed, after)
            for (_, used), length in zip(self._earlier, lengths[1:], strict=True):
                rows_before += used
                window = _Window(window.left_after(used).cut(length), length, self.methods, rows_before, seed, after)
            self._window = window
        return self._window


class _Window:
    """Pieces, packed into rows that are in the order of their use."""

    def __init__(
        self,
        pieces: PieceTable,
        length: int,
        methods: Sequence[Method],
        rows_before: int,
        seed: int,
        after: list[Cursor],
    ) -> None:
        pieces = pieces[scrambled(torch.arange(len(pieces)) + seed).argsort(stable=True)]  # mixes the sources
        self._pieces, rows = spread_remainders(pieces, pack(pieces.size, length, methods), length)
        rows = [rows[index] for index in order_rows(self._pieces, rows, rows_before, seed)]
        self.rows = read_long_documents_in_turn(self._pieces, rows, length, seed)
        self.cursors_after = after
        self._columns = torch.stack([self._pieces.source, self._pieces.start, self._pieces.size], 1).numpy()

    def row(self, index: int) -> Row:
        return list(map(DocumentPiece._make, self._columns[self.rows[index]].tolist()))

    def left_after(self, used: int) -> PieceTable:
        return self._pieces[[piece for row in self.rows[used:] for piece in row]].mended()
