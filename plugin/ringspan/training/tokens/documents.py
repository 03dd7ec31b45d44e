"""Tokenized documents on disk, which are read a piece at a time."""

import copy
import shutil
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ringspan.files import atomic, storage
from ringspan.training.tokens import token_folder
from ringspan.training.tokens.edges import Edges, EdgesInMemory, UncheckedEdges
from ringspan.training.tokens.token_folder import TokenFiles, TokenWriter

_SAMPLES, _SAMPLE_TOKENS = 32, 64


class Documents:
    """Tokenized documents in one long file. Get them from `Documents.write`, `Documents.open` or `tokenize`.

    Attributes:
        folder: Where the files are. It may be a URL.
        index: The document boundaries on disk, in which a stream looks documents up.
    """

    def __init__(self, folder: str | Path, edges: Tensor | Edges) -> None:
        self.folder = storage.locate(folder)
        self.index = edges if isinstance(edges, Edges) else Edges.all_of(EdgesInMemory(edges.numpy()))
        self._hidden = np.empty(0, np.int64)  # rising: where a stretch without targets starts, ends, starts, ...

    def __repr__(self) -> str:
        return f"<{self.count:,} documents with {self.tokens:,} tokens in {self.folder}>"

    @classmethod
    def write(
        cls, folder: str | Path, documents: Iterable[Sequence[int]], *, masks: Iterable[Sequence[bool]] | None = None
    ) -> "Documents":
        """Store token IDs in a new folder, from one process. The folder appears only once it is complete.

        Args:
            folder: The folder to make. It may be a URL.
            documents: Each document's token IDs. They are read one at a time, and empty ones are left out.
            masks: For each document, one value a token: true where it is a target. Without them, all tokens are.

        Returns:
            The stored documents.

        Raises:
            FileExistsError: The folder exists.
            ValueError: No document has a token, or the masks do not fit the documents.
        """
        folder = storage.locate(folder)
        is_remote, masked = storage.is_remote(folder), masks is not None
        if token_folder.is_whole(folder) if is_remote else folder.exists():
            raise FileExistsError(f"{folder} exists already. Open it, or write to a new folder.")
        local = storage.cache_of(folder) if is_remote else folder
        try:
            with TokenWriter(local, masked) as writer:
                for ids, mask in zip(documents, repeat(None) if masks is None else masks, strict=masked):
                    writer.append(ids, mask)
                    writer.end_document()
                if is_remote:
                    storage.delete(local)  # a copy of what the URL once held
                writer.publish()
        finally:
            shutil.rmtree(atomic.partial(local), ignore_errors=True)
        if is_remote:
            token_folder.upload(local, folder)
        return cls.open(folder)

    @classmethod
    def open(cls, folder: str | Path) -> "Documents":
        """Open stored documents. They stay on disk, and are checked against their checksums as they are read.

        Args:
            folder: A folder that `Documents.write` made. From a URL, each machine fetches a copy once.

        Returns:
            Its documents.

        Raises:
            ValueError: The folder lacks its files, they do not fit each other, or a newer ringspan wrote them.
        """
        files = TokenFiles.open(storage.locate(folder))
        edges = UncheckedEdges(files.edges) if files.edges.checksum is None else files.edges
        documents = cls(folder, Edges.all_of(edges))
        documents._files = files
        return documents

    @property
    def count(self) -> int:
        """How many documents there are."""
        return self.index.documents

    @property
    def tokens(self) -> int:
        """How many tokens the documents have in all."""
        return self.index.end - self.index.start

    @property
    def has_mask(self) -> bool:
        """Whether the folder stores which tokens are targets, as for chat data. `read_mask` says which."""
        return self._files.mask is not None

    @cached_property
    def edges(self) -> Tensor:
        """[count + 1]. Document i is the file's tokens from `edges[i]` up to `edges[i + 1]`.

        It is read on first use, and takes 8 bytes a document. `spans` reads a part.
        """
        return self.spans(0, self.count)

    @cached_property
    def edges_checksum(self) -> int:
        """The CRC-32 of `edges`, which need not be in memory for it."""
        return self.index.checksum()

    def spans(self, first: int, count: int) -> Tensor:
        """Read the boundaries of some documents.

        Args:
            first: The number of the first document.
            count: How many documents. It may reach beyond the last.

        Returns:
            `edges[first : first + count + 1]`, int64 on the CPU.

        Raises:
            ValueError: `first` is not from 0 to the number of documents, or `count` is negative.
        """
        if not 0 <= first <= self.count or count < 0:
            raise ValueError(f"Cannot read {count} documents from number {first} on, of {self.count}.")
        return torch.from_numpy(self.index.read([(first, count)]))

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
        rest, held = self.index.split(self.index.end - tokens)
        return self._with(rest, self._hidden), self._with(held, self._hidden)

    def without_targets(self, spans: Iterable[tuple[int, int]]) -> "Documents":
        """Keep some spans out of the loss. A stream's sequences and its saved state stay the same.

        Args:
            spans: The start and the length of each span, in tokens of the full file. They may overlap.

        Returns:
            The same documents, in which those tokens are no targets.
        """
        added = [(int(start), int(start + length)) for start, length in spans if length > 0]
        bounds: list[int] = []
        for start, end in sorted([*map(tuple, self._hidden.reshape(-1, 2).tolist()), *added]):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], end)
            else:
                bounds += start, end
        return self._with(self.index, np.array(bounds, np.int64))

    def read(self, pieces: Iterable[tuple[int, int]]) -> Tensor:
        """Read tokens from the file.

        Args:
            pieces: The start and the length of each span to read, in tokens of the full file.

        Returns:
            [tokens], int64 on the CPU: the pieces, end to end.

        Raises:
            ValueError: The file does not match its checksums there.
        """
        return torch.from_numpy(self._files.tokens.read(pieces).astype(np.int64))

    def read_mask(self, pieces: Iterable[tuple[int, int]]) -> Tensor:
        """Read which tokens are targets, that is, which ones the loss predicts.

        Args:
            pieces: As in `read`.

        Returns:
            [tokens], bool on the CPU: the pieces, end to end. Without a mask or `without_targets`, all are true.
        """
        pieces = list(pieces)
        is_target, offset = self._stored_mask(pieces), 0
        for start, length in pieces if len(self._hidden) else ():
            first, last = self._hidden.searchsorted([start, start + length], "right").tolist()
            # The stretches that meet the piece, in the piece's own positions.
            for begin, end in (self._hidden[first - first % 2 : last + last % 2] - int(start)).reshape(-1, 2).tolist():
                is_target[offset + max(begin, 0) : offset + min(end, length)] = False
            offset += int(length)
        return torch.from_numpy(is_target)

    def count_targets(self, pieces: Sequence[tuple[int, int]]) -> int:
        """Count the true values of `read_mask`, without making it where all are.

        Args:
            pieces: As in `read`.

        Returns:
            How many of their tokens are targets.
        """
        if self.has_mask or len(self._hidden):
            return int(np.count_nonzero(self.read_mask(pieces).numpy()))
        return sum(length for _, length in pieces)

    @cached_property
    def sample_checksum(self) -> int:
        """The CRC-32 of some tokens and their stored mask, spread over the file. Stored runs rely on it."""
        size = min(_SAMPLE_TOKENS, self.tokens)
        pieces = [(self.index.start + (self.tokens - size) * place // _SAMPLES, size) for place in range(_SAMPLES + 1)]
        return zlib.crc32(np.concatenate([self.read(pieces).numpy(), self._stored_mask(pieces)]).data)

    @cached_property
    def _files(self) -> TokenFiles:
        return TokenFiles.open(self.folder)

    def _stored_mask(self, pieces: Sequence[tuple[int, int]]) -> np.ndarray:
        if self._files.mask is None:
            return np.ones(sum(length for _, length in pieces), bool)
        return self._files.mask.read(pieces) != 0

    def _with(self, index: Edges, hidden: np.ndarray) -> "Documents":
        other = copy.copy(self)
        other.index, other._hidden = index, hidden
        if index is not self.index:
            for cached in "edges", "edges_checksum", "sample_checksum":
                vars(other).pop(cached, None)
        return other
