"""This machine's copy of files at a URL. Training reads them at random, for which object storage is too slow.

A *receipt* in the copy notes the version of each file at the URL, and its size and time of change here. It is written
last. A file that is no longer as noted, in either place, is fetched again.
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ringspan.files import atomic, storage

_RECEIPT = "receipt.json"
_VERSION_KEYS = "size", "ETag", "etag", "generation", "mtime", "created"  # of fsspec's clients. Each has some.

Versions = dict[str, str]  # by the files' names


def versions(url: Any, names: Iterable[str]) -> Versions:
    """Return the version of each named file that exists at `url`."""
    found = {}
    for name in names:
        with suppress(FileNotFoundError):
            info = storage.retried(url, partial(url.fs.info, f"{url.path}/{name}"))
            found[name] = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
    return found


@dataclass(frozen=True)
class Remote:
    """Files at a URL, as they were when they were opened."""

    url: Any
    versions: Versions

    def fetch(self, again: bool = False) -> Path:
        """Return a local folder with exactly these versions of the files. `again` downloads all of them anew."""
        url, wanted = self.url, self.versions
        with _locked(url) as copy:
            noted = {} if again else _receipt(copy)
            stale = [name for name in wanted if noted.get(name) != _note(copy / name, wanted[name])]
            if not stale and noted.keys() == wanted.keys():
                return copy
            print(f"ringspan: fetching {url} to {copy}", file=sys.stderr, flush=True)
            _keep_only(copy, wanted.keys() - stale)
            for name in stale:
                with atomic.replacing(copy / name) as draft:
                    storage.download(url / name, draft)
            if versions(url, wanted) != wanted:
                raise ValueError(f"{url} changed while it was fetched. Start again once it is written.")
            _write_receipt(copy, wanted)
            return copy

    def repair(self, file: Path, begin: int, end: int) -> None:
        """Fetch a few bytes again. The other ranks are in a step, and could not wait for all of a large file."""
        url = self.url
        with _locked(url) as copy:
            if versions(url, self.versions) != self.versions:
                return
            print(f"ringspan: {file} is damaged. Fetching a part again from {url}", file=sys.stderr, flush=True)
            content = storage.retried(url, partial(url.fs.cat_file, f"{url.path}/{file.name}", start=begin, end=end))
            before = file.stat()
            with (copy / file.name).open("r+b") as target:
                os.pwrite(target.fileno(), content, begin)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # so the receipt holds


def adopt(folder: Path, url: Path, names: Iterable[str]) -> None:
    """Let the files that have just gone from `folder` to `url` be this machine's copy."""
    uploaded = versions(url, names)
    with _locked(url) as copy:
        if not folder.samefile(copy):
            _keep_only(copy, ())
            try:
                for name in uploaded:
                    os.link(folder / name, copy / name)
            except OSError:  # another file system, so they are fetched when they are needed
                return
        _write_receipt(copy, uploaded)


@contextmanager
def _locked(url: Path) -> Iterator[Path]:
    copy = storage.cache_of(url)
    copy.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_name(f"{copy.name}.copy.lock")):
        yield copy


def _keep_only(copy: Path, names: Iterable[str]) -> None:
    for name in {path.name for path in copy.iterdir()}.difference(names):
        storage.delete(copy / name)


def _note(file: Path, version: str) -> list[Any]:
    return [version, file.stat().st_size, file.stat().st_mtime_ns] if file.exists() else []


def _receipt(copy: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((copy / _RECEIPT).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _write_receipt(copy: Path, fetched: Versions) -> None:
    notes = {name: _note(copy / name, version) for name, version in fetched.items()}
    atomic.write(copy / _RECEIPT, json.dumps(notes).encode())
