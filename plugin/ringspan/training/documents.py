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
    """Tokenized documents in one long file. Get them from `Documents.write`, `Documents.open` or `tokenize`.

    Attributes:
        folder: Where the files are.
        edges: [documents + 1]. Document i is the file's tokens from `edges[i]` up to `edges[i + 1]`.
    """

    folder: Path
    edges: Tensor

    @classmethod
    def write(cls, folder: str | Path, documents: Iterable[Sequence[int]]) -> "Documents":
        """Store token IDs in a new folder, from one process. The folder appears only once it is whole.

        Args:
            folder: The folder to make.
            documents: Each document's token IDs. They are read one at a time, and empty ones are left out.

        Returns:
            The stored documents.

        Raises:
            FileExistsError: The folder exists.
            ValueError: No document has a token.
        """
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
        """Open stored documents. Only their edges are read into memory.

        Args:
            folder: A folder that `Documents.write` made.

        Returns:
            Its documents.

        Raises:
            ValueError: The folder lacks its files, or they do not fit each other.
        """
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
        """How many tokens the documents have in all."""
        return int(self.edges[-1] - self.edges[0])

    def hold_out(self, tokens: int) -> tuple["Documents", "Documents"]:
        """Set the end of the data aside, for validation. Nothing is copied, and one document may be cut in two.

        Args:
            tokens: How many tokens to set aside.

        Returns:
            All but the last `tokens` tokens, and then those.

        Raises:
            ValueError: Either part would be empty.
        """
        if not 0 < tokens < self.tokens:
            raise ValueError(f"Cannot hold out {tokens} tokens of a data set that has {self.tokens}.")
        cut = self.edges[-1:] - tokens
        rest, held = torch.cat([self.edges[self.edges < cut], cut]), torch.cat([cut, self.edges[self.edges > cut]])
        return Documents(self.folder, rest), Documents(self.folder, held)

    def read(self, pieces: Iterable[tuple[int, int]]) -> Tensor:
        """Read tokens from the file.

        Args:
            pieces: The start and the length of each stretch to read, in tokens of the whole file.

        Returns:
            [tokens], int64 on the CPU: the pieces, end to end.
        """
        raw = bytearray()
        with (self.folder / _TOKENS).open("rb") as file:
            for start, length in pieces:
                file.seek(4 * start)
                raw += file.read(4 * length)
        return torch.frombuffer(raw, dtype=torch.int32).long()
