"""Many stretches of documents at once, as columns, and the ways to cut and join them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class PieceTable:
    source: Tensor
    entry: Tensor  # of the source, counted on through all epochs, so it tells the copies of a document apart
    document_size: Tensor
    start: Tensor  # in the source's file
    size: Tensor

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, index: Tensor | list[int]) -> "PieceTable":
        return PieceTable(*(column[index] for column in vars(self).values()))

    @staticmethod
    def joined(parts: Sequence["PieceTable"]) -> "PieceTable":
        return PieceTable(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def parts(self, index: Tensor, skipped: Tensor, size: Tensor) -> "PieceTable":
        """Of each piece in `index`, the `size` tokens that follow the first `skipped`."""
        return replace(self[index], start=self.start[index] + skipped, size=size)

    def cut(self, length: int) -> "PieceTable":
        """Cut each piece that exceeds the sequence length into full sequences and a remainder."""
        counts = -(-self.size // length)
        index = torch.repeat_interleave(counts)
        skipped = (torch.arange(len(index)) - (counts.cumsum(0) - counts)[index]) * length
        return self.parts(index, skipped, (self.size[index] - skipped).clamp(max=length))

    def mended(self) -> "PieceTable":
        """Join the parts of a document that follow each other in the file."""
        parts = self
        for column in "start", "entry", "source":
            parts = parts[getattr(parts, column).argsort(stable=True)]
        goes_on = (parts.source.diff() == 0) & (parts.entry.diff() == 0) & (parts.start.diff() == parts.size[:-1])
        begins = torch.cat([goes_on.new_ones(1), ~goes_on])
        firsts = parts[begins]
        return replace(firsts, size=torch.zeros_like(firsts.size).index_add(0, begins.cumsum(0) - 1, parts.size))
