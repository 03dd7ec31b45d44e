"""The documents in a user's text or JSON Lines file, and rows of tokens cut from them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.nn.loss import IGNORED
from ringspan_patches.data.decoding import read_lines

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_texts(path: str | Path, field: str = "text") -> Iterator[str]:
    """The documents in a file: `field` of each JSON line, or a text file as a whole. Blank ones are left out."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"There is no data file {path}. Give a text file, or a .jsonl file with a {field!r} field.")
    texts = _json_texts(path, field) if path.suffix.lower() in _JSON_LINES else ["".join(read_lines(path))]
    yield from (text for text in texts if text.strip())


def _json_texts(path: Path, field: str) -> Iterator[str]:
    # The JSON loader of `datasets` would turn text that looks like a date into one, and names no line in its errors.
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield _text_in(line.removesuffix("\n"), field, where=f"{path}, line {number}")


def _text_in(line: str, field: str, where: str) -> str:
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
    """Documents laid end to end and cut into equal rows, in which they do not see each other.

    All tokens are in memory, which suits fine-tuning. For a large corpus, use `tokenize` and `PackedStream`.
    `len()` is the number of rows.

    Attributes:
        tokens: The token IDs, [rows, length].
        starts: True where a document begins, [rows, length].
    """

    tokens: Tensor
    starts: Tensor

    @classmethod
    def from_file(cls, path: str | Path, tokenizer: Any, length: int, field: str = "text") -> "PackedRows":
        """Tokenize a file and cut it into rows.

        Args:
            path: A JSON Lines file (.jsonl, .ndjson or .json) with a document on each line, or a text file, which
                is one document. Either is in UTF-8, or in UTF-16 with a byte-order mark.
            tokenizer: A Hugging Face tokenizer. Its end-of-text token, if it has one, closes each document.
            length: The number of tokens in a row.
            field: The JSON field that holds the text.

        Returns:
            The rows, in the file's order. Tokens after the last full row are dropped.

        Raises:
            ValueError: The file is missing, has a line that cannot be read, or has too few tokens for one row.
                The message names the file, and the line if one is at fault.
        """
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
        """Some of the rows, as a causal language model's keyword arguments.

        A document that was cut at the end of a row goes on as a new document in the next one.

        Args:
            rows: The rows' indices, in one dimension.
            device: Where the batch is put.

        Returns:
            `input_ids`, `position_ids` and `labels`, each [len(rows), length], and `cu_seq_lens_q`, the documents'
            edges in the flattened batch. Positions restart at each document, whose first token is no target.

        Raises:
            IndexError: There is no such row.
        """
        ids, columns = self.tokens[rows].long(), torch.arange(self.tokens.shape[1])
        positions = columns - (columns * self.starts[rows]).cummax(1).values
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
        # Positions alone would not restart the recurrences of a hybrid model.
        edges = pad(positions.flatten() == 0, (0, 1), value=True).nonzero()[:, 0]
        batch["cu_seq_lens_q"] = edges.int()
        return {name: tensor.to(device) for name, tensor in batch.items()}
