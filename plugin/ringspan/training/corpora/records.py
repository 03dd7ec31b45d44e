"""The documents in one file or in one data set of the Hub, each a text or a conversation."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringspan.training.corpora.decoding import read_blocks
from ringspan.training.corpora.json_files import JsonArray, json_lines
from ringspan.training.corpora.tables import csv_rows, rows_of, typed_rows

_HALF_A_PAIR = re.compile("[\ud800-\udfff]")  # JSON can spell half of a surrogate pair, which no tokenizer takes


@dataclass(frozen=True)
class Text:
    """A document of prose. That of a text file is read only as its blocks are asked for, and only once."""

    where: str
    blocks: Iterable[str]


@dataclass(frozen=True)
class Conversation:
    """A document of chat: the arguments of `apply_chat_template`."""

    where: str
    messages: list[dict[str, Any]]
    tools: list[Any] | None


Record = Text | Conversation


@dataclass
class DataFile:
    """A file in one of `formats.FORMATS`. `read` is how many of its `size` bytes have been read."""

    path: Path
    format: str
    size: int
    read: int = 0

    def records(self, field: str) -> Iterator[Record]:
        """Yield the file's documents in order, without the blank ones."""
        if self.format == "text":
            if not all(block.isspace() for block in read_blocks(self.path)):
                yield Text(str(self.path), read_blocks(self.path, self._note))
        else:
            yield from _records(self.path, self._rows(field), field)

    def _rows(self, field: str) -> Iterable[tuple[str, Any]]:
        if self.format in ("csv", "tsv"):
            return csv_rows(self.path, self.format, field, self._note)
        if self.format in ("parquet", "arrow"):
            return typed_rows(self.path, self.format, field, lambda share: self._note(int(share * self.size)))
        blocks = read_blocks(self.path, self._note)
        if self.format == "json" and next(filter(None, map(str.strip, read_blocks(self.path))), "")[:1] == "[":
            return JsonArray(self.path, blocks)
        return json_lines(self.path, blocks)

    def _note(self, read: int) -> None:
        self.read = read


@dataclass
class HubDataset:
    """What `datasets.load_dataset` finds by a name: a data set on the Hub, or a folder with a data set card."""

    name: str
    subset: str | None
    split: str
    _dataset: Any = None

    def records(self, field: str) -> Iterator[Record]:
        """Yield the documents as they are downloaded, without the blank ones."""
        import datasets  # which takes seconds

        try:
            if self._dataset is None:
                self._dataset = datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)
        except Exception as error:  # the Hub's client has many kinds
            lead = (
                ""
                if Path(self.name).is_dir()
                else f"There is no data at {self.name} in the working folder {Path.cwd()}. "
            )
            raise ValueError(f"{lead}`datasets` cannot load a data set {self.name}: {error}") from None
        numbered = ((f"row {number}", row) for number, row in enumerate(rows_of(self._dataset, field), 1))
        yield from _records(self.name, numbered, field)


def _records(origin: str | Path, rows: Iterable[tuple[str, Any]], field: str) -> Iterator[Record]:
    for place, row in rows:
        where = f"{origin}, {place}"
        if not isinstance(row, dict):
            found = f"it is a {type(row).__name__}"
        elif field not in row:
            found = f"its fields are {list(row)}"
        elif isinstance(value := row[field], str):
            if value and not value.isspace():
                yield Text(where, [checked_text(value, where)])
            continue
        elif isinstance(value, list) and all(isinstance(message, dict) for message in value):
            if value:
                yield Conversation(where, [_message(each, where) for each in value], _tools(row.get("tools"), where))
            continue
        else:
            found = f"that holds {json.dumps(value, default=str)[:40]}"
        raise ValueError(f"{where}: there is no text in a field {field!r}; {found}.")


def checked_text(text: str, where: str) -> str:
    if not text.isascii() and (half := _HALF_A_PAIR.search(text)):
        raise ValueError(f"{where} holds {half[0]!a}, which is not a valid character. Remove it.")
    return text


def _message(stored: dict[str, Any], where: str) -> dict[str, Any]:
    """Check a stored chat message. A null counts as a missing key, as it must in Parquet."""
    message = {key: value for key, value in stored.items() if value is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str | list)):
        raise ValueError(
            f"{where}: a message needs text in 'role' and in 'content', but one is "
            f"{json.dumps(stored, default=str)[:80]}. Write each as {{'role': 'user', 'content': 'Hello'}}."
        )
    return message


def _tools(stored: Any, where: str) -> list[Any] | None:
    """Read a conversation's tools. They are often stored as JSON text, because their schemas differ."""
    try:
        return (json.loads(stored) if stored and isinstance(stored, str) else stored) or None
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}: the field 'tools' is neither a list nor JSON: {error.msg}.") from None
