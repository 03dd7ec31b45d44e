"""The bytes of a file, on this machine or at a URL, compressed or not."""

import bz2
import errno
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow

from ringspan.files import storage
from ringspan.training.corpora.formats import parse_name

_REQUEST_BYTES = 2**23


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """The file as it is stored. It can seek.

    Raises:
        OSError: A transfer has failed for good, whatever the reader in the block has made of that.
    """
    if not storage.is_remote(path):
        with path.open("rb") as file:
            yield file
        return
    remote = _RemoteFile(path)
    try:
        yield io.BufferedReader(remote, _REQUEST_BYTES)
    finally:
        if remote.failure:
            raise remote.failure


class _RemoteFile(io.RawIOBase):
    """Each read is one request, which is tried again if it fails or brings too little."""

    def __init__(self, url: Any) -> None:
        self.failure: OSError | None = None
        self._url, self._position = url, 0
        self._file = storage.retried(url, partial(url.fs.open, url.path, cache_type="none"))

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        def fetch(count: int) -> bytes:
            self._file.seek(self._position)
            if len(content := self._file.read(count)) != count:
                raise ConnectionError(f"{len(content)} of {count} bytes have arrived")
            return bytes(content)

        try:
            if count := max(0, min(len(buffer), self._file.size - self._position)):
                buffer[:count] = storage.retried(self._url, partial(fetch, count))
        except Exception as error:
            self.failure = OSError(errno.EIO, f"The transfer of {self._url} has failed, so run again: {error}")
            raise self.failure from error
        self._position += count
        return count


def _only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise NotImplementedError(f"it is an archive of {len(names)} files")
    return archive.open(names[0])


# fsspec's own table reads only the first file of a zip, and needs two more packages for what pyarrow has built in.
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["gz", "gzip"], gzip.open),
    **dict.fromkeys(["bz2", "bzip2"], bz2.open),
    **dict.fromkeys(["zst", "zstd"], partial(pyarrow.CompressedInputStream, compression="zstd")),
    "lz4": partial(pyarrow.CompressedInputStream, compression="lz4"),
    "xz": lzma.open,
    "zip": _only_member,
}


@contextmanager
def _decompressed(path: Path) -> Iterator[tuple[Any, Any]]:
    """The stored file, and its content."""
    suffix = parse_name(path.name).compression
    with open_file(path) as file:
        try:
            yield file, _DECOMPRESSORS[suffix](file) if suffix else file
        except RuntimeError as error:  # a zip that is encrypted, or the like
            raise ValueError(f"{path} cannot be read: {error}. Unpack it, and give what it holds.") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            if "too much memory" in str(error):
                raise ValueError(
                    f"{path} was compressed with a window above 128 MB, as by `zstd --long=31`, which is not read. "
                    "Unpack it with `zstd -d --long=31`, or compress it again without `--long`."
                ) from None
            raise ValueError(
                f"{path} is damaged or cut short, or is no .{suffix} file: {error}. Copy it again, or correct its name."
            ) from None


def name_in_zip(path: Path) -> str:
    with _decompressed(path) as (_, member):
        return Path(member.name).name


def read_bytes(path: Path, size: int, on_read: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """The file's content, decompressed, in blocks of `size`. `on_read` is told how far into the file that is.

    Raises:
        ValueError: The compressed data is damaged.
    """
    with _decompressed(path) as (file, content):
        while block := content.read(size):
            if on_read:
                on_read(file.tell())
            yield block
