"""Lengths as people type them: 131072, 128k or 1M."""

import codecs
import re
from fractions import Fraction
from itertools import cycle
from pathlib import Path

MOST_DOCUMENTS = 2**17
_LARGEST_FILE = 2**24
_LENGTH = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*([km]?)")
_LIST_OF_LENGTHS = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s\["]*(\d|\]|$)')  # after any byte-order mark
_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def parse_length(text: str) -> int:
    bare = text.strip().strip("\"'").strip().lower()
    if re.fullmatch(r"\d{1,3}([,_]\d{3})+", bare):
        bare = re.sub("[,_]", "", bare)
    found = _LENGTH.fullmatch(bare)
    # Without a unit, 1.000 may mean one or a thousand.
    if not found or ("." in found[1] and not found[2]) or (length := int(Fraction(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"{text.strip()[:40]!r} is not a length. Write a whole number above 0: 131072, 128k or 1M.")
    return length


def format_length(tokens: int) -> str:
    for unit in "Mk":
        if tokens and not tokens % _UNITS[unit.lower()]:
            return f"{tokens // _UNITS[unit.lower()]}{unit}"
    return str(tokens)


def names_a_corpus(word: str) -> bool:
    """Whether a --docs word is a corpus. A plain text file, or one that begins with a number, lists lengths."""
    path = Path(word)
    if not path.is_file():
        return path.is_dir() or any(sign in word for sign in ("*", "?", "://"))
    with path.open("rb") as file:
        beginning = file.read(64).replace(b"\0", b"")
    return path.suffix.lower() not in ("", ".txt") and not _LIST_OF_LENGTHS.match(beginning)


def read_lengths(words: list[str]) -> list[int]:
    """Read the lengths in `words`, or in the files that they name."""
    lengths: list[int] = []
    for word in words:
        if Path(word).exists():
            lengths += _read_file(Path(word))
        elif word[:1].isdigit():
            lengths.append(parse_length(word))
        else:
            raise ValueError(f"{word!r} is neither a length nor a file.")
    return lengths


def pack_row(lengths: list[int], tokens: int) -> list[int]:
    """Fill a row with documents: in order, repeated, the last one cut."""
    row: list[int] = []
    supply = cycle(lengths)
    while tokens:
        if len(row) == MOST_DOCUMENTS:
            raise ValueError(f"The sequence would hold more than {MOST_DOCUMENTS:,} documents, the planner's limit.")
        row.append(min(tokens, next(supply)))
        tokens -= row[-1]
    return row


def _read_file(path: Path) -> list[int]:
    """Read a file with one length a line, or a JSON list of them."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Give a sample of the lengths.")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as text: {error}") from None
    is_list, lengths = text.lstrip().startswith("["), []
    for number, line in enumerate(text.splitlines(), 1):
        for word in filter(str.strip, re.split(r"[\[\],]", line) if is_list else [line]):
            try:
                lengths.append(parse_length(word))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error} Give one a line, or a JSON list.") from None
    if not lengths:
        raise ValueError(f"{path} holds no length. Give one a line, or a JSON list.")
    return lengths
