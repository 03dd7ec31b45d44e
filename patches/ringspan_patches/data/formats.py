"""Which format a file's name stands for."""

import re
from pathlib import Path

FORMATS = "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"
HOW_TO_STATE = f"State its format with the `format` option: one of {', '.join(FORMATS)}."

_TEXT_SUFFIXES = {"txt", "text", "md", "rst"}
_RECORD_SUFFIXES = {name: name for name in FORMATS[1:]} | {
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "pq": "parquet",
    "parq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
}
_UNREAD_SUFFIXES = {"xlsx", "xls", "ods", "docx", "pdf", "epub", "tar", "tgz", "7z", "rar", "warc", "wet"}
_UNREAD_SUFFIXES |= {"avro", "orc", "sqlite", "pkl", "pickle", "npy", "npz", "h5", "hdf5", "tfrecord"}
_COMPRESSION_SUFFIXES = {"gz", "bz2", "xz", "zst", "zstd", "lz4", "zip"}


def check_format(format: str) -> str:
    """The format that an option names, which may be by a suffix such as "txt"."""
    name = format.lower().lstrip(".")
    if name not in {"auto", *_TEXT_SUFFIXES, *_RECORD_SUFFIXES}:
        raise ValueError(f"There is no format {format!r}. It is auto or one of {', '.join(FORMATS)}.")
    return "text" if name in _TEXT_SUFFIXES else _RECORD_SUFFIXES.get(name, name)


def named_format(path: Path) -> str | None:
    """The format that a suffix anywhere in the name stands for, as in a.jsonl.00.gz. Text comes last."""
    suffixes = _suffixes(path)
    if unread_suffix(path):
        return None
    for suffix in reversed(suffixes):
        # `split` appends two letters, as in a.jsonlaa.
        if found := _RECORD_SUFFIXES.get(suffix) or _RECORD_SUFFIXES.get(suffix[:-2] if len(suffix) > 4 else ""):
            return found
    return "text" if _TEXT_SUFFIXES.intersection(suffixes) else None


def unread_suffix(path: Path) -> str | None:
    """The suffix of a format that is not read. What follows it counts more: paper.pdf.txt is text."""
    for suffix in reversed(_suffixes(path)):
        if suffix in _UNREAD_SUFFIXES:
            return suffix
        if suffix in _TEXT_SUFFIXES or suffix in _RECORD_SUFFIXES:
            break
    return None


def looks_like_a_file(path: Path) -> bool:
    return bool(named_format(path) or unread_suffix(path) or _COMPRESSION_SUFFIXES.intersection(_suffixes(path)))


def _suffixes(path: Path) -> list[str]:
    """Without a shard's number, as in a.jsonl-00001."""
    suffixes = path.name.lower().split(".")[1:]
    known = _UNREAD_SUFFIXES | _COMPRESSION_SUFFIXES
    return [suffix if suffix in known else re.split("[^a-z]", suffix)[0] for suffix in suffixes]
