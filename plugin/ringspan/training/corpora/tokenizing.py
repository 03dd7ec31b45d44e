"""Tokenizing a user's corpus once, for all ranks and all restarts."""

import hashlib
import json
import re
from pathlib import Path
from threading import Event
from typing import Any

from ringspan.comm.failures import fail_on_all_ranks
from ringspan.files import storage
from ringspan.training.corpora.control_tokens import TextTokenizer, kept_as_text
from ringspan.training.corpora.encoding import is_chat
from ringspan.training.corpora.sources import CorpusSource, find_source, holds_tokens
from ringspan.training.corpora.storing import store
from ringspan.training.corpora.waiting import on_rank_zero
from ringspan.training.tokens.documents import Documents
from ringspan.training.tokens.token_folder import is_whole, upload


def tokenize(
    path: str | Path,
    tokenizer: Any,
    cache: str | Path,
    field: str = "text",
    *,
    format: str = "auto",
    split: str = "train",
    subset: str | None = None,
    control_tokens: bool = False,
) -> Documents:
    """Tokenize a corpus once, and give its documents to every rank.

    Every rank makes the call. Rank 0 writes the tokens on all its cores, and the others wait for as long as that takes.
    After an interruption, the same call goes on where it stopped. A later call reuses the tokens, unless an argument,
    the tokenizer, or a file's name, size or version differs.

    Args:
        path: A file, a folder or a glob, which may be a URL such as "s3://bucket/corpus", or a data set on the Hub as
            "owner/name". The files are JSON Lines, JSON, Parquet, Arrow, CSV, TSV or text, compressed or not. A text
            file is one document. A folder that `Documents.write` or this function made is only opened.
        tokenizer: A Hugging Face tokenizer. Its end-of-text token, if it has one, closes each text.
        cache: The folder under which the tokens are stored. All ranks must share it, unless it is a URL.
        field: The field or column that holds the text. If it holds lists of messages, they go through the tokenizer's
            chat template, and only the assistant's turns are targets.
        format: "text", "jsonl", "json", "csv", "tsv", "parquet" or "arrow". With "auto", each file's name tells it.
        split: Which split of a folder or of a data set on the Hub is read.
        subset: Which configuration of a data set on the Hub is read, if not its default one.
        control_tokens: Whether a string such as "<|im_start|>" in the data becomes that token. Else it stays text.

    Returns:
        The documents, in the files' order and without the blank ones. Their tokens stay on disk.

    Raises:
        ValueError: On all ranks, if the data is missing, ambiguous or damaged, or the tokens cannot be written.
            The message names the file, and the line or row if one is at fault.
    """

    def find_or_write(stop: Event) -> str:
        if holds_tokens(path):
            return str(storage.locate(path))
        source, as_text = find_source(path, format, split, subset), kept_as_text(tokenizer, control_tokens)
        of_texts, of_chats = (storage.locate(cache) / name for name in _folder_names(source, tokenizer, field, as_text))
        if found := next(filter(is_whole, (of_texts, of_chats)), None):
            return str(found)
        folder = of_chats if (chat := is_chat(source, field)) else of_texts
        local = storage.cache_of(folder) if storage.is_remote(folder) else folder
        store(source, TextTokenizer(tokenizer, as_text), field, chat, local, stop)
        if not is_whole(folder):  # another machine may have been faster
            upload(local, folder)
        return str(folder)

    folder = on_rank_zero(find_or_write)
    with fail_on_all_ranks(ValueError):
        return Documents.open(folder)


def _folder_names(source: CorpusSource, tokenizer: Any, field: str, as_text: set[str]) -> tuple[str, str]:
    """Where the tokens belong if the source holds texts, and if it holds conversations. Neither needs it read."""
    of_texts = _hash((source.identity, field, sorted(as_text), _rules(tokenizer)))
    of_chats = _hash((of_texts, tokenizer.chat_template, tokenizer.special_tokens_map))
    stem = re.sub(r"[*?[\]#]", "_", Path(source.name.partition("?")[0]).stem)
    return f"{stem}-{of_texts}", f"{stem}-{of_chats}"


def _rules(tokenizer: Any) -> list[Any]:
    """All that decides a tokenizer's tokens, and nothing that differs between machines, such as its folder."""
    rules = [type(tokenizer).__name__, tokenizer.eos_token_id, tokenizer.split_special_tokens]
    if getattr(tokenizer, "is_fast", False):
        # Truncation and padding come first. Each call sets them anew.
        return [*rules, tokenizer.backend_tokenizer.to_str().split('"added_tokens":', 1)[-1]]
    # One in Python has no such description. Its switches, its merges and an example stand for it.
    switches = {name: value for name, value in vars(tokenizer).items() if isinstance(value, bool) and name != "verbose"}
    model = getattr(tokenizer, "sp_model", None)
    merges = model.serialized_model_proto() if model else list(getattr(tokenizer, "bpe_ranks", ()))
    added = sorted((number, repr(token)) for number, token in tokenizer.added_tokens_decoder.items())
    return [*rules, switches, merges, added, tokenizer.get_vocab(), tokenizer(" An Éxample, 123.").input_ids]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]
