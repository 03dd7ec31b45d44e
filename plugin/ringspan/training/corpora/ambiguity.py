"""Refusing a folder or a glob whose files may hold a document twice, or something that is no document."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import chain

from ringspan.files import storage
from ringspan.training.corpora.files import open_file
from ringspan.training.corpora.formats import parse_name
from ringspan.training.corpora.records import DataFile

_LISTED = 20
_NARROW = "Move away what is not data, or give a glob that matches only the data."
_COPY = re.compile(r"^copy of |( ?\(\d+\)|[ _.-]+(copy|backup|bak|old|orig)( ?\(?\d+\)?)?)$", re.IGNORECASE)
_LEFT_OVER = re.compile(r".*([~#]|\.(bak|backup|old|orig|save|te?mp|part|partial|crdownload|incomplete)(\.\D*)?)", re.I)
_ABOUT_THE_DATA = re.compile(r"((?i:readme)|LICEN[CS]E|CHANGELOG|CITATION|CONTRIBUTING|COPYING|NOTICE)([^a-zA-Z].*)?")


def refuse(source: str, problem: str, files: list[DataFile], remedy: str = _NARROW) -> None:
    """Raise a ValueError that lists the `files`, if there are any."""
    if files:
        names = [str(file.path).removeprefix(source.rstrip("/") + "/") for file in files[:_LISTED]]
        more = f" and {len(files) - _LISTED:,} more" if len(files) > _LISTED else ""
        raise ValueError(f"{source} has {problem}: {', '.join(names)}{more}. {remedy}")


def check_unambiguous(source: str, files: list[DataFile]) -> None:
    for group in _groups(files, lambda file: (file.path.parent, _COPY.sub("", parse_name(file.path.name).stem))):
        # Shards differ in their numbers, and none of them lacks one.
        numbers = [(*_COPY.findall(name.stem), name.shard) for name in (parse_name(file.path.name) for file in group)]
        if ("",) in numbers or len(set(numbers)) < len(numbers):
            refuse(source, "files that are named as copies of each other", group)
    local = [file for file in files if file.size and not storage.is_remote(file.path)]
    for group in _groups(local, lambda file: file.path.stat()[1:3] if file.path.stat().st_ino else file.path):
        refuse(source, "links to the same file", group)
    for alike in _groups([file for file in files if file.size and file.format != "text"], _name_and_size):
        for group in _groups(alike, _beginning):
            refuse(source, "files with the same name, size and beginning", group)
    for problem, suspects in {
        "backups or unfinished files": [file for file in files if _is_left_over(file.path.name)],
        "files that may describe the data": [
            file for file in files if file.format == "text" and _ABOUT_THE_DATA.fullmatch(file.path.name)
        ],
    }.items():
        if len(suspects) < len(files):  # or else they are what the user means
            refuse(source, problem, suspects)
    for group in _groups([file for file in files if file.format != "text"], _stem_and_shard):
        if len({file.format for file in group}) > 1:
            refuse(source, "files of one name in several formats", group)


def check_one_format(folder: str, files: list[DataFile]) -> None:
    """Refuse files of several formats, which are often an export of the same documents, or notes on them."""
    by_format = _groups(files, lambda file: file.format.replace("jsonl", "json"), least=1)
    if len(by_format) > 1:
        remedy = "Choose one with the `format` option. To read them all, give a glob, which has no splits."
        refuse(folder, "files of several formats", list(chain(*sorted(by_format, key=len))), remedy)


def _groups(files: list[DataFile], key: Callable[[DataFile], Hashable], least: int = 2) -> list[list[DataFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return [group for group in groups.values() if len(group) >= least]


def _is_left_over(name: str) -> bool:
    """Whether a name is a backup's or a copy's. Only what follows the format counts: my.old.book.txt is not."""
    return bool(_LEFT_OVER.fullmatch(parsed.shard if (parsed := parse_name(name)).format else name))


def _stem_and_shard(file: DataFile) -> tuple[str, str]:
    return (name := parse_name(file.path.name)).stem, name.shard


def _name_and_size(file: DataFile) -> tuple[str, int]:
    return file.path.name, file.size


def _beginning(file: DataFile) -> int:
    with open_file(file.path) as opened:
        return hash(opened.read(2**20))
