"""A user's text or JSON Lines file, read through `datasets` and cut into rows of tokens."""

import codecs
import glob
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from torch import Tensor
from torch.nn.functional import pad

from ringspan.nn.loss import IGNORED


def read_texts(path: str | Path, field: str = "text") -> Iterator[str]:
    """The documents in a file: `field` of each JSON line, or a text file as a whole."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"There is no data file {path}. Give a text file, or a .jsonl file with a {field!r} field.")
    disable_progress_bars()  # every rank would draw its own
    as_json, encoding = path.suffix.lower() in (".jsonl", ".ndjson", ".json"), _encoding(path)
    # Lines are parsed here because the JSON loader guesses at types and does not say which line is wrong.
    lines = _lines(path, encoding, "line" if as_json else "document")
    for number, line in enumerate(lines, 1):
        text = _field(line, field, f"{path}, line {number}") if as_json and line.strip() else line
        if text.strip():
            yield text


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "replace") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or (not line.isascii() and any("\udc80" <= char <= "\udcff" for char in line)):
                raise ValueError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
    return encoding


def _lines(path: Path, encoding: str, unit: str) -> Iterator[str]:
    if path.stat().st_size <= len(codecs.BOM_UTF8) and not path.read_text(encoding):
        return
    with tempfile.TemporaryDirectory() as cache:
        pattern = glob.escape(str(path.resolve()))
        for batch in Dataset.from_text(pattern, cache_dir=cache, encoding=encoding, sample_by=unit).iter(1000):
            yield from batch["text"]


def _field(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}: {error.msg}. JSON Lines has one whole JSON object on each line.") from None
    if not isinstance(record, dict) or not isinstance(record.get(field), str):
        found = f"its fields are {list(record)}" if isinstance(record, dict) else f"it is a {type(record).__name__}"
        raise ValueError(f"{where}: there is no text in a field {field!r}; {found}.")
    return record[field]


@dataclass(frozen=True)
class PackedRows:
    """Documents laid end to end and cut into equal rows, in which they do not see each other."""

    tokens: Tensor  # [rows, length]
    starts: Tensor  # [rows, length], true where a document begins

    @classmethod
    def from_file(cls, path: str | Path, tokenizer: Any, length: int, field: str = "text") -> "PackedRows":
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        encoded = (tokenizer(text, verbose=False).input_ids + end for text in read_texts(path, field))
        docs = [torch.tensor(ids, dtype=torch.int32) for ids in encoded]
        if (total := sum(map(len, docs))) < length:
            raise ValueError(
                f"{path} has {total} tokens, too few for one row of {length}. Add text or shorten the rows."
            )
        starts = torch.cat([torch.arange(len(doc)) == 0 for doc in docs])
        return cls(*(x[: total - total % length].view(-1, length) for x in (torch.cat(docs), starts)))

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, rows: Tensor, device: str) -> dict[str, Tensor]:
        ids, columns = self.tokens[rows].long(), torch.arange(self.tokens.shape[1])
        positions = columns - (columns * self.starts[rows]).cummax(1).values
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
        # Positions alone would not restart the recurrences of a hybrid model.
        edges = pad(positions.flatten() == 0, (0, 1), value=True).nonzero()[:, 0]
        batch["cu_seq_lens_q"] = edges.int()
        return {name: tensor.to(device) for name, tensor in batch.items()}
