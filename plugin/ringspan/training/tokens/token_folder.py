"""The files of a token folder: opening them, uploading them, and writing them so that an interrupted job can go on.

    edges.int64    0     3 4         9       where each document begins, and then the end
    tokens.int32   a a a b c c c c c         named masked-tokens.int32 beside a mask
    mask.uint8     0 1 1 0 0 0 1 1 0         only where some tokens are no targets
    *.crc32                                  the checksums of each of those files' blocks; optional
    format.json    {"format": 2, ...}        with each file's whole checksum; absent in format 1

Masked tokens have a name of their own, so that nothing trains on all of them by mistake: not a copy of the folder
that lacks the mask, and not a version of ringspan that knows no masks.
"""

import json
import os
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ringspan.files import atomic, local_copy, storage
from ringspan.files.checked_file import SUFFIX, CheckedFile, DamagedFileError, Origin, checksums_of, update_checksums
from ringspan.files.local_copy import Remote

TOKENS, MASKED_TOKENS, EDGES, MASK = "tokens.int32", "masked-tokens.int32", "edges.int64", "mask.uint8"
_FORMAT_FILE, _FORMAT = "format.json", 2
_CONTENT = TOKENS, MASKED_TOKENS, MASK, EDGES
_FILES = _FORMAT_FILE, *(name + SUFFIX for name in _CONTENT), *_CONTENT  # the edges last: they mark an upload as whole


def is_token_folder(path: str | Path) -> bool:
    """Whether `path`, which may be a URL, is meant as a token folder, be it whole or damaged."""
    return any(storage.exists(storage.locate(path) / name) for name in (EDGES, TOKENS, MASKED_TOKENS))


def is_whole(folder: str | Path) -> bool:
    """Whether a finished token folder is there. It may be a URL, where an upload is finished once the edges are."""
    folder = storage.locate(folder)
    return storage.exists(folder / EDGES) and any(storage.exists(folder / name) for name in (TOKENS, MASKED_TOKENS))


def upload(folder: Path, url: str | Path) -> None:
    """Copy a local token folder to a URL, in place of any that is there. This machine then need not fetch it."""
    url, names = storage.locate(url), [name for name in _FILES if (folder / name).exists()]
    for name in reversed(local_copy.versions(url, _FILES)):
        storage.delete(url / name)
    for name in names:
        storage.upload(folder / name, url / name)
    local_copy.adopt(folder, url, names)


class TokenFiles:
    """The files of a local token folder. Opening makes sure that they fit each other, and reads only a few blocks."""

    def __init__(self, folder: Path, origin: Origin | None = None) -> None:
        self._folder, self._origin, self._checksums = folder, origin, _stated_checksums(folder)
        present = [name for name in _CONTENT if (folder / name).is_file()]
        tokens = _require_files(folder, present)
        self.edges, self.tokens = self._open(EDGES, np.int64), self._open(tokens, np.int32)
        if tokens == MASKED_TOKENS and not (MASK in present and (folder / MASK).stat().st_size == self.tokens.count):
            raise DamagedFileError(f"{folder} is damaged: it needs a {MASK} with a byte for each token.")
        self.mask = self._open(MASK, np.uint8) if MASK in present else None
        is_shaped = self.edges.count >= 2 and not self.edges.bytes % 8 and not self.tokens.bytes % 4
        if not is_shaped or self.edges.read([(0, 1), (self.edges.count - 1, 1)]).tolist() != [0, self.tokens.count]:
            raise self.edges.damaged(f"it does not fit the {self.tokens.bytes:,} bytes of {tokens}")

    @classmethod
    def open(cls, folder: Path) -> "TokenFiles":
        """From a local folder, or from this machine's copy of a URL."""
        if not storage.is_remote(folder):
            return cls(folder)
        remote = Remote(folder, local_copy.versions(folder, _FILES))
        _require_files(folder, remote.versions)
        with suppress(DamagedFileError):  # which may be the copy's fault
            return cls(remote.fetch(), remote)
        return cls(remote.fetch(again=True), remote)

    def _open(self, name: str, dtype: type[np.integer]) -> CheckedFile:
        file = CheckedFile(self._folder / name, dtype, self._origin)
        if self._checksums.get(name, file.checksum) != file.checksum:
            raise file.damaged(f"{name}{SUFFIX} is missing, or does not fit {_FORMAT_FILE}")
        return file


def _require_files(folder: Path, present: Collection[str]) -> str:
    """Returns the name of the tokens' file."""
    tokens = MASKED_TOKENS if MASKED_TOKENS in present or MASK in present else TOKENS
    if tokens not in present or EDGES not in present:
        raise ValueError(f"{folder} has no {tokens} and {EDGES}. Make them with `Documents.write`.")
    return tokens


def _stated_checksums(folder: Path) -> dict[str, int]:
    """Raises a ValueError unless this version of ringspan knows all that `folder` holds."""
    if not (path := folder / _FORMAT_FILE).is_file():
        return {}
    try:
        stated = json.loads(path.read_bytes())
        stored, checksums = stated["format"], dict(stated.get("crc32", {}))
    except (ValueError, KeyError, TypeError):
        raise DamagedFileError(f"{folder} is damaged: {_FORMAT_FILE} does not say which format it has.") from None
    if stored not in (1, _FORMAT):
        raise ValueError(
            f"{folder} has format {stored!r}, and this version of ringspan reads formats up to {_FORMAT}. "
            "Upgrade ringspan, or tokenize the text again."
        )
    return checksums


class TokenWriter:
    """Appends tokens to `atomic.partial(folder)`. As a context manager, it closes the files.

    Args:
        folder: The folder that `publish` makes.
        masked: Whether a mask is stored.
        tokens: How many tokens to keep of an earlier writer's, whose `sync` counted them.
        documents: The same for finished documents.
    """

    def __init__(self, folder: Path, masked: bool, tokens: int = 0, documents: int = 0) -> None:
        self.tokens, self.documents = tokens, documents
        self._folder, self._draft = folder, atomic.partial(folder)
        self._draft.mkdir(parents=True, exist_ok=True)
        self._tokens_name = MASKED_TOKENS if masked else TOKENS
        sizes = {self._tokens_name: 4 * tokens, EDGES: 8 * (documents + 1)} | ({MASK: tokens} if masked else {})
        for stale in {TOKENS, MASKED_TOKENS, MASK} - sizes.keys():
            (self._draft / stale).unlink(missing_ok=True)
            checksums_of(self._draft / stale).unlink(missing_ok=True)
        self._files = {name: (self._draft / name).open("ab") for name in sizes}
        for name, size in sizes.items():
            if tokens and self._files[name].tell() < size:
                raise ValueError(f"{self._draft} is damaged: {name} was cut short. Remove that folder.")
            self._files[name].truncate(size)  # which also writes the first edge, a zero
        self.sync()  # and so the checksums of what was cut off go too
        self._last_edge = array("q")
        with (self._draft / EDGES).open("rb") as edges:
            edges.seek(8 * documents)
            self._last_edge.fromfile(edges, 1)

    def __enter__(self) -> "TokenWriter":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def append(self, ids: Sequence[int], mask: Sequence[bool] | None = None) -> None:
        """Add tokens to the current document."""
        if mask is not None:
            if len(mask) != len(ids):
                raise ValueError(f"A document has {len(ids)} tokens, but its mask has {len(mask)} values.")
            self._files[MASK].write(bytes(map(bool, mask)))
        self._files[self._tokens_name].write(array("i", ids))
        self.tokens += len(ids)

    def end_document(self) -> None:
        """Close the current document, unless it has no token."""
        if self.tokens > self._last_edge[0]:
            self._last_edge[0] = self.tokens
            self._files[EDGES].write(self._last_edge)
            self.documents += 1

    def sync(self) -> None:
        """Put all that `tokens` and `documents` count safely on disk."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        self._checksums = {name: update_checksums(self._draft / name) for name in self._files}

    def publish(self) -> None:
        """Make the folder appear, whole."""
        if not self.documents:
            raise ValueError("The data set is empty: it has 0 documents and 0 tokens.")
        self.sync()
        (self._draft / _FORMAT_FILE).write_text(json.dumps({"format": _FORMAT, "crc32": self._checksums}))
        atomic.publish(self._folder)
