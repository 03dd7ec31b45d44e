"""Turning the bytes of a user's file into lines of text."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

_BLOCK_BYTES = 2**20

# Bytes that cannot be decoded become NUL, which no text holds. One test then finds them, and their line. It also
# finds binary files and UTF-16 without a byte-order mark, which are full of NULs.
_AS_NUL = "ringspan-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file in UTF-8, or in UTF-16 with a byte-order mark. All line ends become a line feed.

    Raises:
        ValueError: A line is not text. The message names the file and the line.
    """
    for number, line in enumerate(_decoded_lines(path), 1):
        if "\0" in line:
            raise ValueError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
        yield line


def _decoded_lines(path: Path) -> Iterator[str]:
    """A block at a time, because a corpus may be larger than the memory."""
    characters: Any = webencodings.IncrementalDecoder("utf-8", errors=_AS_NUL)  # a byte-order mark overrides UTF-8
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    unfinished = ""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            block += file.readline()  # or a very long line would be copied once for each of its blocks
            *lines, unfinished = (unfinished + decoder.decode(block)).split("\n")
            yield from (line + "\n" for line in lines)
    yield from io.StringIO(unfinished + decoder.decode(b"", final=True))
