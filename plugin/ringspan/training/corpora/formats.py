"""Which format and compression a file's name stands for. Its content is never asked."""

import re
from typing import NamedTuple

FORMATS = "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"
HOW_TO_STATE = f"State its format with the `format` option: one of {', '.join(FORMATS)}."

_TEXT_SUFFIXES = {"txt", "text", "md", "rst"}
_RECORD_SUFFIXES = {name: name for name in FORMATS[1:]} | {
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "tab": "tsv",
    "pq": "parquet",
    "parq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
}
_UNREAD_SUFFIXES = {"xlsx", "xls", "ods", "docx", "pdf", "epub", "tar", "tgz", "7z", "rar", "warc", "wet"}
_UNREAD_SUFFIXES |= {"avro", "orc", "sqlite", "pkl", "pickle", "npy", "npz", "h5", "hdf5", "tfrecord"}
_COMPRESSION_SUFFIXES = {"gz", "bz2", "xz", "zst", "zstd", "lz4", "zip", "gzip", "bzip2"}


def check_format(format: str) -> str:
    """The format that an option names, which may be by a suffix such as "txt"."""
    name = format.lower().lstrip(".")
    if name not in {"auto", *_TEXT_SUFFIXES, *_RECORD_SUFFIXES}:
        raise ValueError(f"There is no format {format!r}. It is auto or one of {', '.join(FORMATS)}.")
    return "text" if name in _TEXT_SUFFIXES else _RECORD_SUFFIXES.get(name, name)


class Name(NamedTuple):
    """The parts of a file's name. Those of "a.jsonl.00.gz" are "a", "jsonl", ".00" and "gz".

    Attributes:
        format: One of `FORMATS`, the suffix of a format that is not read, or "".
    """

    stem: str
    format: str
    shard: str
    compression: str


def parse_name(name: str) -> Name:
    """The last suffix of a format counts, so paper.pdf.txt is text. But a.jsonl.txt is JSON Lines."""
    parts, format, at, end = name.split("."), "", 0, ""
    for index in reversed(range(1, len(parts))):
        suffix = parts[index].lower()
        word = re.split("[^a-z]", suffix)[0]  # without a shard's number, as in a.jsonl-00001
        if len(word) > 4 and word not in _RECORD_SUFFIXES and word[:-2] in _RECORD_SUFFIXES:
            word = word[:-2]  # `split` appends two letters, as in a.jsonlaa
        if unread := {suffix, word} & _UNREAD_SUFFIXES:
            format, at = (format, at) if format else (unread.pop(), index)
            break
        if word in _RECORD_SUFFIXES or (word in _TEXT_SUFFIXES and not format):
            format, at, end = _RECORD_SUFFIXES.get(word, "text"), index, suffix[len(word) :]
            if format != "text":
                break
    after = [part.lower() for part in parts[at + 1 :]]  # a.gz.parquet is compressed inside
    compression = next((part for part in reversed(after) if part in _COMPRESSION_SUFFIXES), "")
    if not format:
        return Name(".".join(part for part in parts if part.lower() != compression or not part), "", "", compression)
    shard = ".".join([end, *(part for part in after if part != compression)])
    return Name(".".join(parts[:at]), format, shard, compression)
