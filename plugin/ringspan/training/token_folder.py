"""The files of a token folder, and writing them so that an interrupted job can go on.

    edges.int64    0     3 4         9       where each document begins, and then the end
    tokens.int32   a a a b c c c c c         named masked-tokens.int32 beside a mask
    mask.uint8     0 1 1 0 0 0 1 1 0         only where some tokens are no targets
    format.json    {"format": 2}             absent in format 1

Masked tokens have a name of their own, so that nothing trains on all of them by mistake: not a copy of the folder
that lacks the mask, and not a version of ringspan that knows no masks.
"""

import json
import os
from array import array
from collections.abc import Sequence
from pathlib import Path

from ringspan.training import atomic

TOKENS, MASKED_TOKENS, EDGES, MASK = "tokens.int32", "masked-tokens.int32", "edges.int64", "mask.uint8"
_FORMAT_FILE, _FORMAT = "format.json", 2


def is_token_folder(path: Path) -> bool:
    """Whether `path` is meant as a token folder, be it whole or damaged."""
    return any((path / name).is_file() for name in (TOKENS, MASKED_TOKENS, EDGES))


def check_format(folder: Path) -> None:
    """Raise a ValueError unless this version of ringspan knows all that `folder` holds."""
    if not (path := folder / _FORMAT_FILE).is_file():
        return
    try:
        stored = json.loads(path.read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder} is damaged: {_FORMAT_FILE} does not say which format it has.") from None
    if stored not in (1, _FORMAT):
        raise ValueError(
            f"{folder} has format {stored!r}, and this version of ringspan reads formats up to {_FORMAT}. "
            "Upgrade ringspan, or tokenize the text again."
        )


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
        self._files = {name: (self._draft / name).open("ab") for name in sizes}
        for name, size in sizes.items():
            if tokens and self._files[name].tell() < size:
                raise ValueError(f"{self._draft} is damaged: {name} was cut short. Remove that folder.")
            self._files[name].truncate(size)  # which also writes the first edge, a zero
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

    def publish(self) -> None:
        """Make the folder appear, whole."""
        if not self.documents:
            raise ValueError("The data set is empty: it has 0 documents and 0 tokens.")
        self.sync()
        (self._draft / _FORMAT_FILE).write_text(json.dumps({"format": _FORMAT}))
        atomic.publish(self._folder)
