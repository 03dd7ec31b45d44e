"""Tokenizing a user's corpus once, for all ranks and all restarts."""

import hashlib
from pathlib import Path
from threading import Event
from typing import Any

from ringspan.comm.failures import fail_on_all_ranks
from ringspan.training.documents import Documents
from ringspan.training.token_folder import is_token_folder
from ringspan_patches.data.encoding import is_chat
from ringspan_patches.data.records import DataFile
from ringspan_patches.data.sources import NoDataError, Source, find_source
from ringspan_patches.data.storing import store
from ringspan_patches.data.waiting import on_rank_zero


def tokenize(
    path: str | Path,
    tokenizer: Any,
    cache: str | Path,
    field: str = "text",
    *,
    format: str = "auto",
    split: str = "train",
    subset: str | None = None,
) -> Documents:
    """Tokenize a corpus once, and give its documents to every rank.

    Every rank makes the call. Rank 0 writes the tokens on all its cores, and the others wait for as long as that takes.
    After an interruption, the same call goes on where it stopped. A later call reuses the tokens, unless an argument
    or a file's name, size or time of change differs.

    Args:
        path: A file, a folder, a glob, or a data set on the Hub as "owner/name". The files are JSON Lines, JSON,
            Parquet, Arrow, CSV, TSV or text, compressed or not. A text file is one document. A folder that
            `Documents.write` or this function made is only opened.
        tokenizer: A Hugging Face tokenizer. Its end-of-text token, if it has one, closes each text.
        cache: The folder under which the tokens are stored. All ranks must share it.
        field: The field or column that holds the text. If it holds lists of messages, they go through the tokenizer's
            chat template, and only the assistant's turns are targets.
        format: "text", "jsonl", "json", "csv", "tsv", "parquet" or "arrow". With "auto", each file's name tells it.
        split: Which split of a folder or of a data set on the Hub is read.
        subset: Which configuration of a data set on the Hub is read, if not its default one.

    Returns:
        The documents, in the files' order and without the blank ones. Their tokens stay on disk.

    Raises:
        ValueError: On all ranks, if the data is missing, empty or damaged, or the tokens cannot be written.
            The message names the file, and the line or row if one is at fault.
    """

    def find_or_write(stop: Event) -> Path:
        if is_token_folder(stored := Path(path).expanduser()):
            return stored
        try:
            source = find_source(path, format, split, subset)
        except NoDataError:
            raise ValueError(f"There is no data at {path}. {NoDataError.remedy}") from None
        of_texts, of_chats = _folders(source, tokenizer, field, Path(cache))
        if found := next(filter(Path.exists, (of_texts, of_chats)), None):
            return found
        folder = of_chats if (chat := is_chat(source, field)) else of_texts
        store(source, tokenizer, field, chat, folder, stop)
        return folder

    folder = on_rank_zero(find_or_write)
    with fail_on_all_ranks(ValueError):
        return Documents.open(folder)


def _folders(source: Source, tokenizer: Any, field: str, cache: Path) -> tuple[Path, Path]:
    """Where the tokens belong if the source holds texts, and if it holds conversations. Neither needs it read."""
    # The example tells apart tokenizers that share a vocabulary, but normalize or split in other ways.
    rules = sorted(tokenizer.get_vocab().items()), tokenizer(" An Éxample, 123.").input_ids
    # Version 0.1.0 knew a file by its name, size and time alone, and its folders are found by that.
    identity: Any = source.identity[0] if _read_as_in_first_release(source) else source.identity
    decisive = (*identity, field, rules, tokenizer.eos_token_id)
    template = getattr(tokenizer, "chat_template", None), getattr(tokenizer, "special_tokens_map", None)
    stem = Path(source.name).stem.replace("*", "_")
    return cache / f"{stem}-{_hash(decisive)}", cache / f"{stem}-{_hash((decisive, template))}"


def _read_as_in_first_release(source: Source) -> bool:
    """That took any file for prose unless its name ended as JSON's do, and such tokens of a table are wrong."""
    if not (Path(source.name).is_file() and isinstance(file := source.parts[0], DataFile)):
        return False
    formats = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
    return file.format == formats.get(file.path.suffix.lower(), "text")


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
