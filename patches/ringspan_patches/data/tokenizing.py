"""Tokenizing a user's text once, for all ranks and all restarts."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training.documents import Documents
from ringspan_patches.data.texts import read_texts


def tokenize(path: str | Path, tokenizer: Any, cache: str | Path, field: str = "text") -> Documents:
    """Tokenize a file's documents once, and give them to every rank.

    Every rank makes the call. Rank 0 writes the tokens while the others wait. A later call reuses them, unless the
    file's name, size or time of change, the field or the tokenizer differs.

    Args:
        path: A JSON Lines file (.jsonl, .ndjson or .json) with a document on each line, or a text file, which is
            one document. Either is in UTF-8, or in UTF-16 with a byte-order mark. A folder is taken as the result
            of `Documents.write`, and is only opened.
        tokenizer: A Hugging Face tokenizer. Its end-of-text token, if it has one, closes each document.
        cache: The folder under which the tokens are stored. All ranks must share it.
        field: The JSON field that holds the text.

    Returns:
        The documents, in the file's order and without the blank ones. Their tokens stay on disk.

    Raises:
        ValueError: On all ranks, if the data is missing, empty or damaged, or the tokens cannot be written.
            The message names the file, and the line if one is at fault.
    """
    path, folder = Path(path), None
    with fail_on_all_ranks(ValueError):
        if path.is_dir():
            folder = path
        elif not path.is_file():
            raise ValueError(f"There is no data at {path}. Give a text file, a .jsonl file or a tokenized folder.")
        elif rank_and_world()[0] == 0:
            folder = Path(cache) / f"{path.stem}-{_fingerprint(path, tokenizer, field)}"
            if not folder.exists():
                Documents.write(folder, _encode(path, tokenizer, field))
    written: Any = gather_objects(folder)[0]
    with fail_on_all_ranks(ValueError):
        return Documents.open(written)


def _fingerprint(path: Path, tokenizer: Any, field: str) -> str:
    """A hash of what decides the tokens."""
    # The example tells apart tokenizers that share a vocabulary, but normalize or split in other ways.
    rules = sorted(tokenizer.get_vocab().items()), tokenizer(" An Éxample, 123.").input_ids
    stat = path.stat()
    source = repr((path.name, stat.st_size, stat.st_mtime_ns, field, rules, tokenizer.eos_token_id))
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _encode(path: Path, tokenizer: Any, field: str) -> Iterator[list[int]]:
    texts, end = read_texts(path, field), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not (batch := list(islice(texts, 256))):
        raise ValueError(f"{path} is empty: it has 0 documents and 0 tokens.")
    while batch:
        yield from (ids + end for ids in tokenizer(batch, verbose=False).input_ids)
        batch = list(islice(texts, 256))
