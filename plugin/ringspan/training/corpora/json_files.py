"""The values in JSON Lines and in a JSON array, one at a time.

The JSON loader of `datasets` is not used for files, because it guesses types before it applies the stated ones: the
text "2024-01-02" comes out as "2024-01-02 00:00:00". It also holds an array whole, and names no line in its errors.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ringspan.training.corpora.decoding import split_lines

_NOT_SPACE = re.compile(r"\S")


def json_lines(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield each value of a JSON Lines file, after its location."""
    for number, line in enumerate(split_lines(blocks), 1):
        if not line.isspace():
            yield f"line {number}", _parse_line(line, f"{path}, line {number}")


def _parse_line(line: str, where: str) -> Any:
    try:
        return json.loads(line.removesuffix("\n").removeprefix("\ufeff"))  # `cat` leaves each file's byte-order mark
    except json.JSONDecodeError as error:
        remedy = "JSON Lines has one complete JSON object on each line. For another format, use the `format` option."
        raise ValueError(f"{where}: {error.msg}. {remedy}") from None


class JsonArray:
    """Iterates over a file that begins with "[", as `json_lines` does."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._text, self._at, self._line = "", 0, 1  # `_text` begins in `_line`, and is parsed up to `_at`

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._take("[")
        if self._peek() != "]":
            for number in count(1):
                yield f"item {number}", self._value()
                if self._peek() == "]":
                    break
                self._take(",")
        self._take("]")
        if self._peek():
            raise self._error("Extra data", self._at)

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, character: str) -> None:
        if self._peek() != character:
            raise self._error(f"Expecting {character!r}", self._at)
        self._at += 1

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                # The longest thing that a block's end can break, but for a string, is an escaped surrogate pair.
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= 12
                if not (cut_off and self._read_more()):
                    raise self._error(error.msg, error.pos) from None

    def _read_more(self) -> bool:
        """Double what is left to parse, so that a long value is not tried once for each of its blocks."""
        more, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (block := next(self._blocks, "")):
            more.append(block)
            wanted -= len(block)
        if more:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _error(self, cause: str, position: int) -> ValueError:
        line = self._line + self._text.count("\n", 0, position)
        return ValueError(f"{self._path}, line {line}: {cause}. It must be one JSON array of objects.")
