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
    """The documents of a text or JSON Lines file, each closed by the end-of-text token.

    Rank 0 writes them under `cache`, which all ranks must share. A folder is taken as tokenized already.
    """
    path, folder = Path(path), None
    with fail_on_all_ranks(ValueError):
        if path.is_dir():
            folder = path
        elif not path.is_file():
            raise ValueError(f"There is no data at {path}. Give a text file, a .jsonl file or a tokenized folder.")
        elif rank_and_world()[0] == 0:
            stat, rules = path.stat(), (sorted(tokenizer.get_vocab().items()), tokenizer(" An Éxample, 123.").input_ids)
            source = repr((path.name, stat.st_size, stat.st_mtime_ns, field, rules, tokenizer.eos_token_id))
            folder = Path(cache) / f"{path.stem}-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
            if not folder.exists():
                Documents.write(folder, _encode(path, tokenizer, field))
    written: Any = gather_objects(folder)[0]
    with fail_on_all_ranks(ValueError):
        return Documents.open(written)


def _encode(path: Path, tokenizer: Any, field: str) -> Iterator[list[int]]:
    texts, end = read_texts(path, field), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not (batch := list(islice(texts, 256))):
        raise ValueError(f"{path} is empty: it has 0 documents and 0 tokens.")
    while batch:
        yield from (ids + end for ids in tokenizer(batch, verbose=False).input_ids)
        batch = list(islice(texts, 256))
