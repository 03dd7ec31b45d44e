"""packing="cut": each source's documents are laid end to end, and a row ends wherever it is full.

documents    a a a b b b b b c c d d d d d d
rows        |a a a b|b b b b|c c d d|d d d d|
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.training.packing.sources import Piece, Row, Source, seed_of

_PREVIEWED_ROWS = 512


class CutRows:
    """Endless rows, each from the source that is furthest behind its share of the tokens."""

    def __init__(self, sources: Sequence[Source], shares: Sequence[float], length: int, seed: int) -> None:
        self._tapes = [_Tape(source, number, seed) for number, source in enumerate(sources)]
        self._shares, self._length = shares, length

    def __next__(self) -> Row:
        used = (tape for tape in self._tapes if self._shares[tape.number])
        behind = min(used, key=lambda tape: (tape.drawn + self._length / 2) / self._shares[tape.number])
        return behind.take(self._length)

    def place(self) -> dict[str, Any]:
        return {"tapes": [[tape.epoch, tape.position, tape.drawn] for tape in self._tapes]}

    def seek(self, place: dict[str, Any]) -> None:
        for tape, saved in zip(self._tapes, place["tapes"], strict=True):
            tape.epoch, tape.position, tape.drawn = saved

    def preview(self) -> list[Row]:
        """The next rows, which stay to be taken."""
        ahead = copy.copy(self)
        ahead._tapes = [copy.copy(tape) for tape in self._tapes]
        return [next(ahead) for _ in range(_PREVIEWED_ROWS)]

    def one_epoch(self) -> Iterator[Row]:
        """From a new stream without upsampling. Each source's last row may be short."""
        for tape in self._tapes:
            while left := tape.source.documents.tokens - tape.drawn:
                yield tape.take(min(left, self._length))


class _Tape:
    """One source's documents end to end, shuffled anew in each epoch."""

    def __init__(self, source: Source, number: int, seed: int) -> None:
        self.source, self.number, self._seed = source, number, seed
        self.epoch, self.position, self.drawn = 0, 0, 0  # tokens in this epoch, and in all
        self._shuffled: tuple[int, Tensor, Tensor] | None = None

    def take(self, tokens: int) -> Row:
        row, end = [], self.drawn + tokens
        while self.drawn < end:
            starts, edges = self._order()
            begin, stop = self.position, min(self.position + end - self.drawn, int(edges[-1]))
            first, last = (torch.searchsorted(edges, torch.tensor([begin, stop - 1]), right=True) - 1).tolist()
            cuts = edges[first : last + 2].clamp(begin, stop)
            offsets = starts[first : last + 1] + cuts[:-1] - edges[first : last + 1]
            row += [Piece(self.number, *piece) for piece in zip(offsets.tolist(), cuts.diff().tolist(), strict=True)]
            self.drawn += stop - begin
            self.epoch, self.position = (self.epoch + 1, 0) if stop == edges[-1] else (self.epoch, stop)
        return row

    def _order(self) -> tuple[Tensor, Tensor]:
        """In this epoch's order: where each document starts in the file, and the documents' edges on the tape."""
        if self._shuffled is None or self._shuffled[0] != self.epoch:
            # Stored runs rely on the first source's order, so this seed and this generator must stay as they are.
            seed = seed_of(self._seed, self.epoch, self.number) if self.number else seed_of(self._seed, self.epoch)
            order = torch.randperm(self.source.entries, generator=torch.Generator().manual_seed(seed))
            starts, sizes = self.source.locate(order, torch.tensor(self.epoch).expand_as(order))
            self._shuffled = self.epoch, starts, torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        return self._shuffled[1:]
