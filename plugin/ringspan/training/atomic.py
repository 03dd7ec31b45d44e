"""Folders that are either whole or absent, whenever the process or the machine stops."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def partial(folder: Path) -> Path:
    """Where `folder` is put together."""
    return folder.with_name(folder.name + PARTIAL)


def publish(folder: Path) -> None:
    """Move the finished `partial(folder)` into place, once its files are safely on disk."""
    for path in (*partial(folder).iterdir(), partial(folder)):
        sync(path)
    partial(folder).rename(folder)
    sync(folder.parent)


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(partial(folder)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
