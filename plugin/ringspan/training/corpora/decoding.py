"""Turning the bytes of a user's file into text."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from ringspan.training.corpora.files import read_bytes

_BLOCK_BYTES = 2**18
_REMEDY = "Save the file as UTF-8. If it is compressed, give it the suffix that says so, such as .gz."

# Bytes that cannot be decoded become NUL, which no text holds. One test then finds them, and their line. It also
# finds binary files and UTF-16 without a byte-order mark, which are full of NULs.
_AS_NUL = "ringspan-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def read_blocks(path: Path, on_read: Callable[[int], None] | None = None, translate: bool = True) -> Iterator[str]:
    """The text of a file in UTF-8, or in UTF-16 with a byte-order mark. With `translate`, line ends become "\\n".

    It comes a block at a time, because a corpus may be larger than the memory. `on_read` is as in `read_bytes`.

    Raises:
        ValueError: A line is not text. The message names the file and the line.
    """
    characters: Any = webencodings.IncrementalDecoder("utf-8", errors=_AS_NUL)  # a byte-order mark overrides UTF-8
    decoder, line = io.IncrementalNewlineDecoder(characters, translate), 1
    for block in chain(read_bytes(path, _BLOCK_BYTES, on_read), [b""]):
        text, undecodable, _ = decoder.decode(block, final=not block).partition("\0")
        if text:
            yield text
        line += text.count("\n")
        if undecodable:
            raise ValueError(f"{path}, line {line}: this is not UTF-8 text. {_REMEDY}")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of `read_blocks`, with their line feeds."""
    return split_lines(read_blocks(path))


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            line, unfinished = "".join([*unfinished, end, "\n"]), []
            yield line
        unfinished.append(rest)
    line, unfinished = "".join(unfinished), []
    if line:
        yield line
