"""Compressed files, which are known by their first bytes and not by their names."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow


def _only_member(file: BinaryIO) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValueError(f"{file.name} is an archive of {len(names)} files. Unpack it, and give the folder.")
    return archive.open(names[0])


# `datasets` needs a further package for each of the last two, which pyarrow has built in.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"PK\x03\x04": _only_member,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
    rb"\x04\x22\x4d\x18": lambda file: pyarrow.CompressedInputStream(file, "lz4"),
}


def _decompressor(path: Path) -> Callable[[BinaryIO], Any] | None:
    if not path.is_file():  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        start = file.read(16)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)


def read_bytes(path: Path, size: int, on_read: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """The file's content, decompressed, in blocks of `size`. `on_read` is told how far into the file that is.

    Raises:
        ValueError: The compressed data is damaged.
    """
    decompress = _decompressor(path)
    with path.open("rb") as file:
        try:
            content = decompress(file) if decompress else file
            while block := content.read(size):
                if on_read:
                    on_read(file.tell())
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise ValueError(f"{path} is damaged or cut short: {error}. Copy or download it again.") from None


@contextmanager
def for_a_loader(path: Path, suffix: str) -> Iterator[Path]:
    """The file's content under a plain name. `datasets` would take "[", "*" or "::" in a name for a pattern."""
    folder = Path(tempfile.mkdtemp(prefix="ringspan-"))
    plain = folder / f"data.{suffix}"
    try:
        if _decompressor(path):
            with plain.open("wb") as file:
                file.writelines(read_bytes(path, 2**20))
        else:
            plain.symlink_to(path.resolve())
        yield plain
    finally:
        shutil.rmtree(folder)
