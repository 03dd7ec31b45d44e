"""Tokenized documents on disk, which are read a piece at a time."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from ringspan.training import atomic
from ringspan.training.token_folder import EDGES, MASK, MASKED_TOKENS, TOKENS, TokenWriter, check_format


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
    def write(
        cls, folder: str | Path, documents: Iterable[Sequence[int]], *, masks: Iterable[Sequence[bool]] | None = None
    ) -> "Documents":
        """Store token IDs in a new folder, from one process. The folder appears only once it is whole.

        Args:
            folder: The folder to make.
            documents: Each document's token IDs. They are read one at a time, and empty ones are left out.
            masks: For each document, one value a token: true where it is a target. Without them, all tokens are.

        Returns:
            The stored documents.

        Raises:
            FileExistsError: The folder exists.
            ValueError: No document has a token, or the masks do not fit the documents.
        """
        folder = Path(folder)
        if folder.exists():
            raise FileExistsError(f"{folder} exists already. Open it, or write to a new folder.")
        masked = masks is not None
        try:
            with TokenWriter(folder, masked) as writer:
                for ids, mask in zip(documents, repeat(None) if masks is None else masks, strict=masked):
                    writer.append(ids, mask)
                    writer.end_document()
                writer.publish()
        finally:
            shutil.rmtree(atomic.partial(folder), ignore_errors=True)
        return cls.open(folder)

    @classmethod
    def open(cls, folder: str | Path) -> "Documents":
        """Open stored documents. Only their edges are read into memory.

        Args:
            folder: A folder that `Documents.write` made.

        Returns:
            Its documents.

        Raises:
            ValueError: The folder lacks its files, they do not fit each other, or a newer ringspan wrote them.
        """
        folder = Path(folder)
        check_format(folder)
        tokens = _tokens_file(folder)
        if not (tokens.is_file() and (folder / EDGES).is_file()):
            raise ValueError(f"{folder} has no {tokens.name} and {EDGES}. Make them with `Documents.write`.")
        raw, size = bytearray((folder / EDGES).read_bytes()), tokens.stat().st_size
        edges = torch.frombuffer(raw, dtype=torch.int64) if len(raw) >= 16 and not len(raw) % 8 else None
        if edges is None or edges[0] != 0 or edges[-1] * 4 != size or (edges.diff() <= 0).any():
            raise ValueError(f"{folder} is damaged: {EDGES} does not fit the {size} bytes of {tokens.name}.")
        documents, mask = cls(folder, edges), folder / MASK
        if documents.has_mask and not (mask.is_file() and mask.stat().st_size == documents.tokens):
            raise ValueError(f"{folder} is damaged: it needs a {MASK} with a byte for each token.")
        return documents

    @cached_property
    def has_mask(self) -> bool:
        """Whether only some tokens are targets, as in chat data. `read_mask` says which."""
        return _tokens_file(self.folder).name == MASKED_TOKENS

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
        return _read(self.folder / (MASKED_TOKENS if self.has_mask else TOKENS), pieces, torch.int32).long()

    def read_mask(self, pieces: Iterable[tuple[int, int]]) -> Tensor:
        """Read which tokens are targets, that is, which ones the loss predicts.

        Args:
            pieces: As in `read`.

        Returns:
            [tokens], bool on the CPU: the pieces, end to end. Without a stored mask, all are true.
        """
        if not self.has_mask:
            return torch.ones(sum(length for _, length in pieces), dtype=torch.bool)
        return _read(self.folder / MASK, pieces, torch.uint8).bool()


def _tokens_file(folder: Path) -> Path:
    masked = (folder / MASKED_TOKENS).exists() or (folder / MASK).exists()
    return folder / (MASKED_TOKENS if masked else TOKENS)


def _read(path: Path, pieces: Iterable[tuple[int, int]], dtype: torch.dtype) -> Tensor:
    raw = bytearray()
    with path.open("rb") as file:
        for start, length in pieces:
            file.seek(dtype.itemsize * start)
            raw += file.read(dtype.itemsize * length)
    return torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
