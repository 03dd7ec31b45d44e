"""Files and folders that are either whole or absent, whenever the process or the machine stops."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringspan.files import storage

PARTIAL = ".partial"


def partial(path: Path) -> Path:
    """Where a local file or folder is put together."""
    return path.with_name(path.name + PARTIAL)


def publish(path: Path) -> None:
    """Move the finished `partial(path)` into place, once it is safely on disk."""
    for each in (*partial(path).rglob("*"), partial(path)):
        sync(each)
    partial(path).replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a local file. Unless the block raises, that then takes the place of `path`."""
    yield partial(path)
    publish(path)


def write(file: Path, content: bytes, writer: str = "") -> None:
    """One small file, which may be a URL. Processes that may write it at once each pass their own `writer`."""
    if storage.is_remote(file):
        storage.retried(file, lambda: file.write_bytes(content))
        return
    with replacing(own := file.with_name(file.name + writer)) as draft:
        draft.write_bytes(content)
    own.replace(file)


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(partial(folder)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
