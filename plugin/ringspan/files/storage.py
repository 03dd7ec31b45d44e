"""Paths that may be URLs of object storage, such as s3://bucket/run. fsspec reaches them.

`locate` gives one kind of object for both, so most code need not know which it has. Object storage differs in that
it has no folders and no renames, that a file appears only once it is whole, and that any request may fail.
"""

import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock

Result = TypeVar("Result")

CHUNK = 2**26  # bytes in one request
PATIENCE = 60.0  # seconds for which a failed transfer is tried again
_is_patient = ContextVar("is_patient", default=True)


class Unreachable(OSError):
    """A transfer has failed again and again."""


_FINAL = FileNotFoundError, FileExistsError, InterruptedError, ValueError, Unreachable


def locate(path: str | Path) -> Path:
    """A local path, or a URL with the same methods.

    Raises:
        ValueError: The URL's scheme is unknown, or its client is not installed.
    """
    if is_remote(path) and not isinstance(path, str):
        return path
    if re.match(r"\w\w+:/[^/]", str(path)):
        raise ValueError(f"{path} looks like a URL that has lost a slash, as `pathlib.Path` makes it. Pass it as text.")
    if not is_remote(path):
        return Path(os.fspath(path).removeprefix("file://")).expanduser()
    import fsspec
    from upath import UPath

    scheme = str(path).partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        remedy = 'Install it with: pip install "ringspan[s3]"' if scheme in ("s3", "s3a") else error
        raise ValueError(f"There is no client for {path}. {remedy}") from None
    return cast(Path, UPath(str(path).rstrip("/"), use_listings_cache=False))  # other machines write there too


def is_remote(path: str | Path) -> bool:
    scheme, separator, _ = str(path).partition("://")
    return bool(separator) and scheme.replace("+", "").isalnum() and scheme != "file"


def retried(path: Path, transfer: Callable[[], Result]) -> Result:
    """Run `transfer`, which reads or writes `path`. For a URL, a failure that may pass is tried again.

    Raises:
        OSError: It has failed every time, or for a lasting cause, such as a missing file or permission.
    """
    if not is_remote(path):
        return transfer()
    first_failure, pause = None, 1.0
    while True:
        try:
            return transfer()
        except PermissionError as error:
            bucket, cause = "/".join(str(path).split("/")[:3]), str(error).rstrip(".")
            raise PermissionError(f"{bucket}: {cause}. Check the credentials and the bucket's policy.") from error
        except _FINAL:
            raise
        except Exception as error:  # each client has kinds of its own
            if type(error).__name__.endswith("CredentialsError"):
                raise PermissionError(f"{path}: {error}. Set the storage's credentials on every machine.") from error
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure >= PATIENCE or not _is_patient.get():
                raise Unreachable(f"{path} has failed again and again, so it is given up: {error}") from error
            print(f"ringspan: {path}: {error}. Trying again in {pause:g} s.", file=sys.stderr, flush=True)
            time.sleep(pause)
            pause = min(2 * pause, 15)


@contextmanager
def impatience() -> Iterator[None]:
    """Turn off this thread's retries in the block, for a caller that is exiting or will try again itself."""
    token = _is_patient.set(False)
    try:
        yield
    finally:
        _is_patient.reset(token)


def exists(path: Path) -> bool:
    """Whether a path exists. Unlike fsspec, it does not take a failed request for a missing file."""
    try:
        return bool(retried(path, path.stat))
    except (FileNotFoundError, NotADirectoryError):
        return False


def read(path: Path) -> bytes:
    return retried(path, path.read_bytes)


def read_range(url: Any, start: int, size: int) -> bytes:
    return retried(url, partial(url.fs.cat_file, url.path, start=start, end=start + size))


def files_under(folder: Path) -> dict[str, int]:
    """The files at any depth, by their names from `folder` on, with their sizes. A missing folder has none."""
    if not is_remote(folder):
        sizes = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            with suppress(FileNotFoundError):  # another process has just renamed it
                sizes[str(path.relative_to(folder))] = path.stat().st_size
        return sizes
    url: Any = folder
    prefix = url.path.rstrip("/") + "/"
    found = retried(folder, lambda: url.fs.find(url.path, detail=True))
    return {name.removeprefix(prefix): info["size"] for name, info in found.items() if name.startswith(prefix)}


def make_folder(folder: Path) -> None:
    """Make a local folder. Object storage needs none, and its client would make a bucket of a misspelt name."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def delete(path: Path) -> None:
    """Delete a file, or a folder with all that it holds. It may be gone already."""
    if not is_remote(path):
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return
    url: Any = path
    for key in retried(path, partial(url.fs.find, url.path)):  # one by one: `rm` takes "[" and "*" for a pattern
        with suppress(FileNotFoundError):
            retried(path, partial(url.fs.rm_file, key))


def move(source: Any, target: Any) -> None:
    """Move a folder within one storage. For a URL, the server copies its files, which are then removed."""
    if not is_remote(source):
        source.rename(target)
        return
    for name in files_under(source):
        retried(source, partial(source.fs.cp_file, f"{source.path}/{name}", f"{target.path}/{name}"))
    delete(source)


def upload(file: Path, url: Any) -> None:
    retried(url, lambda: url.fs.put_file(str(file), url.path))


def download(url: Any, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    retried(url, lambda: url.fs.get_file(url.path, str(file)))


def local_copy(folder: Any) -> Path:
    """The folder itself, or this machine's copy of a URL's. One process fetches it, and again if it has changed."""
    if not is_remote(folder):
        return folder
    if not (names := sorted(files_under(folder))):
        raise FileNotFoundError(f"There are no files under {folder}.")
    versions = [(name, retried(folder, partial(folder.fs.ukey, f"{folder.path}/{name}"))) for name in names]
    copy = cache_of(folder) / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
    make_folder(copy.parent)
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            for name in names:
                if ".." in Path(name).parts or Path(name).is_absolute():
                    raise ValueError(f"{folder} holds a file named {name!r}, which leads out of it.")
                download(folder / name, copy.with_suffix(".partial") / name)
            copy.with_suffix(".partial").rename(copy)
    return copy


def cache_of(url: Path) -> Path:
    """Where this machine keeps its copy of a URL's files, or puts them together. Nothing there is the only copy."""
    root = os.environ.get("RINGSPAN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ringspan")
    return Path(root).expanduser() / f"{url.name}-{hashlib.sha256(str(url).encode()).hexdigest()[:16]}"
