"""A large file of numbers, read a piece at a time. Each block is checked against its checksum as it is read.

    tokens.int32          | block 0 | block 1 | block 2 |
    tokens.int32.crc32    0         c1        c2        c3       the CRC-32 of all that comes before

With running checksums, one call checks any run of blocks, and the checksum of any prefix takes one block to read.
"""

import os
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

BLOCK = 4096  # bytes. The system reads whole pages anyway.
SUFFIX = ".crc32"
_CHUNK = 256 * BLOCK  # read at once

Stretch = tuple[int, int]  # a start and a length


class Origin(Protocol):
    """Where the files of a copy come from."""

    @property
    def url(self) -> Path: ...

    def repair(self, file: Path, begin: int, end: int) -> None: ...


class DamagedFileError(ValueError):
    """A file of a token folder does not hold what was written."""


def checksums_of(file: Path) -> Path:
    return file.with_name(file.name + SUFFIX)


def update_checksums(file: Path) -> int:
    """Cover what has been appended to `file`, or cut from it, since the last call. Returns its whole checksum."""
    with file.open("rb") as content, checksums_of(file).open("a+b") as stored:
        # The last stored checksum may be of a block that was not full.
        kept = max(0, min(file.stat().st_size // BLOCK, stored.tell() // 4 - 2))
        stored.truncate(4 * (kept + 1))  # which also writes the first, a zero
        checksum = _number(os.pread(stored.fileno(), 4, 4 * kept))
        content.seek(kept * BLOCK)
        while block := content.read(BLOCK):
            checksum = zlib.crc32(block, checksum)
            stored.write(array("I", [checksum]))
        stored.flush()
        os.fsync(stored.fileno())
    return checksum


class CheckedFile:
    """Reads a file and verifies its checksums, if it has any. It keeps no descriptor, so it can be pickled.

    Attributes:
        count: How many numbers it holds.
        checksum: That of the whole file, if it has checksums.
    """

    def __init__(self, path: Path, dtype: type[np.integer[Any]], origin: Origin | None = None) -> None:
        self.path, self._dtype, self._origin = path, np.dtype(dtype), origin
        self.bytes = path.stat().st_size
        self.count = self.bytes // self._dtype.itemsize
        self.checksum: int | None = None
        if checksums_of(path).exists():
            with checksums_of(path).open("rb") as stored:
                self.checksum = self._last_checksum(stored.fileno())
                if stored.seek(0, os.SEEK_END) != 4 * (_blocks_in(self.bytes) + 1):
                    raise self.damaged(f"its {self.bytes:,} bytes do not fit {checksums_of(path).name}")

    def read(self, pieces: Iterable[Stretch]) -> np.ndarray:
        """The pieces, end to end. They are counted in numbers, and stop at the file's end."""
        raw, width = bytearray(), self._dtype.itemsize
        with self._opened() as (content, stored):
            for start, length in pieces:
                begin, end = width * int(start), min(width * int(start + length), self.bytes)
                while begin < end:
                    first, skipped = divmod(begin, BLOCK)
                    size = min(end - begin, _CHUNK - skipped)
                    blocks = self._blocks(content, stored, first, -(-(skipped + size) // BLOCK))
                    raw += memoryview(blocks)[skipped : skipped + size]
                    begin += size
        return np.frombuffer(raw, self._dtype)

    def prefix_checksum(self, count: int) -> int:
        """The CRC-32 of the first `count` numbers. The file must have checksums."""
        block, rest = divmod(count * self._dtype.itemsize, BLOCK)
        with self._opened() as (content, stored):
            assert stored is not None
            tail = self._blocks(content, stored, block, 1)[:rest]
            return zlib.crc32(tail, _number(os.pread(stored, 4, 4 * block)))

    def damaged(self, cause: str) -> DamagedFileError:
        original = self._origin.url / self.path.name if self._origin else self.path
        return DamagedFileError(
            f"{original} is damaged: {cause}. Restore its folder from a copy, or remove the folder and "
            "tokenize the text again. A run then resumes with the same batches."
        )

    @contextmanager
    def _opened(self) -> Iterator[tuple[int, int | None]]:
        """The descriptors of the file and of its checksums."""
        with ExitStack() as files:
            content, stored = files.enter_context(open(self.path, "rb", buffering=0)).fileno(), None
            if self.checksum is not None:
                stored = files.enter_context(open(f"{self.path}{SUFFIX}", "rb", buffering=0)).fileno()
            # Another corpus in the same place would pass its own checksums.
            if os.fstat(content).st_size != self.bytes or self._last_checksum(stored) != self.checksum:
                raise self.damaged("it has changed since it was opened")
            yield content, stored

    def _last_checksum(self, stored: int | None) -> int | None:
        return None if stored is None else _number(os.pread(stored, 4, 4 * _blocks_in(self.bytes)))

    def _blocks(self, content: int, stored: int | None, first: int, count: int, may_repair: bool = True) -> bytes:
        blocks = os.pread(content, count * BLOCK, first * BLOCK)
        if stored is None:
            return blocks
        checksums = array("I", os.pread(stored, 4 * (count + 1), 4 * first))
        if zlib.crc32(blocks, checksums[0]) == checksums[-1]:
            return blocks
        begin, end = first * BLOCK, first * BLOCK + len(blocks)
        if not (self._origin and may_repair):
            raise self.damaged(f"bytes {begin:,} to {end:,} do not match {checksums_of(self.path).name}")
        self._origin.repair(self.path, begin, end)
        self._origin.repair(checksums_of(self.path), 4 * first, 4 * (first + len(checksums)))
        return self._blocks(content, stored, first, count, may_repair=False)


def _blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def _number(raw: bytes) -> int:
    return int.from_bytes(raw, sys.byteorder)
