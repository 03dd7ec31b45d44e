"""Writing a source's tokens to a folder, with a record of the progress from which an interrupted job goes on."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from threading import Event

import filelock
from tqdm import tqdm

from ringspan.files import atomic, storage
from ringspan.training.corpora.control_tokens import TextTokenizer
from ringspan.training.corpora.encoding import EncodingCursor, encode
from ringspan.training.corpora.records import DataFile
from ringspan.training.corpora.sources import CorpusSource
from ringspan.training.tokens.token_folder import TokenWriter, is_whole

_PROGRESS = "progress.json"
_SAVE_SECONDS, _REPORT_SECONDS = 1.0, 10.0


def store(source: CorpusSource, tokenizer: TextTokenizer, field: str, chat: bool, folder: Path, stop: Event) -> None:
    """Make the token folder, unless another job does so first.

    Raises:
        ValueError: The data is at fault. The unfinished folder is removed, as mended data gets another one.
        InterruptedError: `stop` was set.
    """
    with _only_writer(folder, stop):
        if is_whole(folder):
            return
        storage.delete(folder)  # such as a copy from a bucket that was cut short
        try:
            _write(source, tokenizer, field, chat, folder, stop)
        except ValueError:
            shutil.rmtree(atomic.partial(folder), ignore_errors=True)
            raise


def _write(source: CorpusSource, tokenizer: TextTokenizer, field: str, chat: bool, folder: Path, stop: Event) -> None:
    progress = atomic.partial(folder) / _PROGRESS
    tokens, documents, place = _load(progress)
    pieces, report = encode(source, tokenizer, field, chat, place), _Report(source, tokens)
    with TokenWriter(folder, chat, tokens, documents) as writer:
        state, saved_at = (tokens, documents, place), time.monotonic()
        try:
            for piece in pieces:
                writer.append(piece.ids, piece.mask)
                if piece.ends_document:
                    writer.end_document()
                state = writer.tokens, writer.documents, piece.place
                if stop.is_set():
                    raise InterruptedError("The tokenizing was stopped.")
                if time.monotonic() - saved_at >= _SAVE_SECONDS:
                    _save(progress, writer, state)
                    saved_at = time.monotonic()
                    report.update(*state)
        finally:
            _save(progress, writer, state)
        if not writer.documents:
            without = "no conversation in which the assistant speaks" if chat else "0 documents and 0 tokens"
            raise ValueError(f"{source.name} is empty: it has {without}.")
        writer.publish()
    (folder / _PROGRESS).unlink()
    report.say(f"done, {writer.documents:,} documents, {writer.tokens:,} tokens")


def _load(progress: Path) -> tuple[int, int, EncodingCursor]:
    try:
        tokens, documents, place = json.loads(progress.read_bytes())
    except FileNotFoundError:
        return 0, 0, EncodingCursor()
    return tokens, documents, EncodingCursor(*place)


def _save(progress: Path, writer: TokenWriter, state: tuple[int, int, EncodingCursor]) -> None:
    """Record the progress. The tokens reach the disk first, so the record never counts more than is there."""
    writer.sync()
    atomic.write(progress, json.dumps(state).encode())


@contextmanager
def _only_writer(folder: Path, stop: Event) -> Iterator[None]:
    """Lock a token folder, since two runs may share a cache. The system releases a dead process's lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path := folder.with_name(f".{folder.name}.lock"))
    for attempt in count():
        try:
            lock.acquire(timeout=0.25)
            break
        except filelock.Timeout:
            if stop.is_set():
                raise InterruptedError("The tokenizing was stopped.") from None
            if not attempt:
                print(f"waiting for another job that writes {folder}", file=sys.stderr, flush=True)
        except (OSError, NotImplementedError):  # some cluster file systems have no locks
            break
    try:
        yield
    finally:
        lock.release()
    path.unlink(missing_ok=True)  # whoever comes later finds the folder


class _Report:
    """tqdm's figures in whole lines, as a bar that redraws itself fills a job's log with carriage returns."""

    def __init__(self, source: CorpusSource, tokens: int) -> None:
        self._source, self._files = source, [part for part in source.parts if isinstance(part, DataFile)]
        self._start = self._time = time.monotonic()
        self._tokens = tokens
        self.say(f"going on after {tokens:,} tokens" if tokens else "starting")

    def update(self, tokens: int, documents: int, place: EncodingCursor) -> None:
        if (seconds := time.monotonic() - self._time) >= _REPORT_SECONDS:
            line = f"{documents:,} documents, {tokens:,} tokens, {(tokens - self._tokens) / seconds:,.0f} tokens/s"
            self._tokens, self._time = tokens, time.monotonic()
            if sizes := [file.size for file in self._files]:
                read = sum(sizes[: place.part]) + self._files[place.part].read
                layout = "{percentage:.0f}% after {elapsed}{postfix}"
                line = tqdm.format_meter(read, sum(sizes), self._time - self._start, bar_format=layout, postfix=line)
            self.say(line)

    def say(self, line: str) -> None:
        print(f"tokenizing {self._source.name}: {line}", file=sys.stderr, flush=True)
