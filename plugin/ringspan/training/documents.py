"""Tokenized documents on disk, which are read a piece at a time."""

import shutil
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ringspan.training import atomic

_TOKENS, _EDGES = "tokens.int32", "edges.int64"


@dataclass(frozen=True, eq=False)
class Documents:
    """Document i is the tokens from `edges[i]` up to `edges[i + 1]` of one long file."""

    folder: Path
    edges: Tensor

    @classmethod
    def write(cls, folder: str | Path, documents: Iterable[Sequence[int]]) -> "Documents":
        """Store token IDs in a new folder, from one process. Empty documents are left out."""
        folder, edges = Path(folder), array("q", [0])
        if folder.exists():
            raise FileExistsError(f"{folder} exists already. Open it, or write to a new folder.")
        draft = atomic.partial(folder)
        draft.mkdir(parents=True, exist_ok=True)
        try:
            with (draft / _TOKENS).open("wb") as file:
                for ids in filter(len, documents):
                    file.write(array("i", ids))
                    edges.append(edges[-1] + len(ids))
            if len(edges) == 1:
                raise ValueError("The data set is empty: it has 0 documents and 0 tokens.")
            (draft / _EDGES).write_bytes(edges)
            atomic.publish(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return cls.open(folder)

    @classmethod
    def open(cls, folder: str | Path) -> "Documents":
        folder = Path(folder)
        if not ((folder / _TOKENS).is_file() and (folder / _EDGES).is_file()):
            raise ValueError(f"{folder} has no {_TOKENS} and {_EDGES}. Make them with `Documents.write`.")
        raw, size = bytearray((folder / _EDGES).read_bytes()), (folder / _TOKENS).stat().st_size
        edges = torch.frombuffer(raw, dtype=torch.int64) if len(raw) >= 16 and not len(raw) % 8 else None
        if edges is None or edges[0] != 0 or edges[-1] * 4 != size or (edges.diff() <= 0).any():
            raise ValueError(f"{folder} is damaged: {_EDGES} does not fit the {size} bytes of {_TOKENS}.")
        return cls(folder, edges)

    @property
    def tokens(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    def hold_out(self, tokens: int) -> tuple["Documents", "Documents"]:
        """All but the last `tokens` tokens, and those."""
        if not 0 < tokens < self.tokens:
            raise ValueError(f"Cannot hold out {tokens} tokens of a data set that has {self.tokens}.")
        cut = self.edges[-1:] - tokens
        rest, held = torch.cat([self.edges[self.edges < cut], cut]), torch.cat([cut, self.edges[self.edges > cut]])
        return Documents(self.folder, rest), Documents(self.folder, held)

    def read(self, pieces: Iterable[tuple[int, int]]) -> Tensor:
        """The tokens of (start, length) pieces, end to end."""
        raw = bytearray()
        with (self.folder / _TOKENS).open("rb") as file:
            for start, length in pieces:
                file.seek(4 * start)
                raw += file.read(4 * length)
        return torch.frombuffer(raw, dtype=torch.int32).long()
