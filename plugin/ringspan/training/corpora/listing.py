"""The files that a path, a folder or a glob stands for, on this machine or at a URL."""

import glob
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ringspan.files import storage
from ringspan.training.tokens.token_folder import is_token_folder

_NEVER_DATA = re.compile(
    r"\..*|(readme([._-][a-z]{2}([_-][a-z]{2,4})?)?|licen[cs]e)(\.(md|txt|rst))?|.*\.(lock|crc|md5|sha\d+)"
    r"|(config|dataset_infos?|dataset_dict)\.json|_success|_temporary|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|__macosx|__pycache__",
    re.IGNORECASE,
)
# What the clients of fsspec call a file's version. Checksums come first, as they outlast a second upload.
_VERSIONS = "ETag", "md5Hash", "etag", "blob_id", "LastModified", "last_modified", "Last-Modified", "mtime", "created"


class FolderEntry(NamedTuple):
    """A file or a folder. A file's `version` changes with its content, and is the same from every machine."""

    path: Path
    is_folder: bool
    size: int
    version: str


def look_up(path: Any) -> FolderEntry | None:
    if not storage.is_remote(path):
        return _local(path) if path.exists() else None
    try:
        return _remote(path, storage.retried(path, partial(path.fs.info, path.path)))
    except FileNotFoundError:
        return None


def matching(pattern: Any) -> list[FolderEntry]:
    """The files that a glob matches, and those in the folders that it matches."""
    if storage.is_remote(pattern):
        found = storage.retried(pattern, partial(pattern.fs.glob, pattern.path, detail=True))
        matches = [_remote(storage.locate(pattern.fs.unstrip_protocol(key)), info) for key, info in found.items()]
    else:
        matches = [_local(Path(name)) for name in glob.glob(str(pattern), recursive=True)]
    # "**" also reaches into folders that are left out. Those that the pattern spells out are meant.
    fixed = set(str(pattern).split("/"))
    matches = [each for each in matches if not any(map(_NEVER_DATA.fullmatch, set(str(each.path).split("/")) - fixed))]
    of_tokens = set(filter(is_token_folder, {each.path.parent for each in matches}))
    return list(dict.fromkeys(_walk_all([each for each in matches if each.path.parent not in of_tokens], ())))


def walk(entry: FolderEntry, above: tuple[Path, ...] = ()) -> Iterator[FolderEntry]:
    """The files at any depth that may be data. `above` ends a loop of links."""
    folder: Any = entry.path
    if not entry.is_folder:
        yield entry
    elif (real := folder if storage.is_remote(folder) else folder.resolve()) not in above:
        children = {child.path.name: child for child in _children(folder)}
        if {"state.json", "dataset_info.json"} <= children.keys():
            # From `save_to_disk`. Other Arrow files in it are caches of `map`.
            for file in json.loads(storage.read(folder / "state.json"))["_data_files"]:
                if file["filename"] not in children:
                    raise ValueError(f"{folder} lacks {file['filename']}, which its state.json names. Copy it again.")
                yield children[file["filename"]]
        else:
            yield from _walk_all(list(children.values()), (*above, real))


def _walk_all(entries: list[FolderEntry], above: tuple[Path, ...]) -> Iterator[FolderEntry]:
    for entry in sorted(entries, key=_in_number_order):
        if not (_NEVER_DATA.fullmatch(entry.path.name) or (entry.is_folder and is_token_folder(entry.path))):
            yield from walk(entry, above)


def _children(folder: Any) -> list[FolderEntry]:
    if not storage.is_remote(folder):
        return [_local(path) for path in folder.iterdir() if path.exists() or not _NEVER_DATA.fullmatch(path.name)]
    listed = storage.retried(folder, partial(folder.fs.ls, folder.path, detail=True))
    named = {info["name"].rstrip("/"): info for info in listed}
    named.pop(folder.path.rstrip("/"), None)  # some tools mark a folder with an empty file of its name
    return [_remote(folder / name.rpartition("/")[2], info) for name, info in named.items()]


def _local(path: Path) -> FolderEntry:
    status = path.stat()
    return FolderEntry(path, path.is_dir(), status.st_size, str(status.st_mtime_ns))


def _remote(url: Path, info: dict[str, Any]) -> FolderEntry:
    version = next((str(info[key]) for key in _VERSIONS if info.get(key)), str(url))
    return FolderEntry(url, info["type"] == "directory", info.get("size") or 0, version)


def _in_number_order(entry: FolderEntry) -> tuple[list[int | str], str]:
    """Return a sort key under which shard-2 comes before shard-10."""
    runs = re.split("([0-9]+)", str(entry.path))
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], str(entry.path)
