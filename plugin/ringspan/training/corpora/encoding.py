"""From a source's documents to their tokens, in order, on all cores and in bounded memory."""

import os
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ringspan.training.corpora import windows
from ringspan.training.corpora.chat import ChatEncoder
from ringspan.training.corpora.control_tokens import TextTokenizer
from ringspan.training.corpora.records import Conversation, Record, Text
from ringspan.training.corpora.sources import CorpusSource

Job = TypeVar("Job")
Result = TypeVar("Result")

_BATCH_JOBS = 256


class EncodingCursor(NamedTuple):
    """How far the encoding has come. All before it has been given out.

    Attributes:
        part: The number of the source's file.
        record: The number of the last document that was begun in it, or -1.
        checksum: Of a bit of that document. A data set on the Hub may change under its name.
        joiner: The `start` and `given` of its `Joiner`, if it is unfinished.
    """

    part: int = 0
    record: int = -1
    checksum: int = 0
    joiner: tuple[int, int] | None = None


class EncodedPiece(NamedTuple):
    """Some of a document's tokens, and the place after them. `mask` is None but for a conversation."""

    ids: list[int]
    mask: list[bool] | None
    place: EncodingCursor

    @property
    def ends_document(self) -> bool:
        return self.place.joiner is None


def is_chat(source: CorpusSource, field: str) -> bool:
    """Whether the source holds conversations, going by its first document."""
    return isinstance(next(source.records(field), None), Conversation)


def encode(
    source: CorpusSource, tokenizer: TextTokenizer, field: str, chat: bool, after: EncodingCursor | None = None
) -> Iterator[EncodedPiece]:
    """The tokens that follow the place `after`. Each text has those of `tokenizer(text)`, and the end-of-text token.

    Raises:
        ValueError: A document cannot be read or encoded. The message says where it is.
    """
    records = _records_after(source, field, chat, after or EncodingCursor())
    return _encode_chats(records, tokenizer, source.name) if chat else _encode_texts(records, tokenizer)


def _records_after(
    source: CorpusSource, field: str, chat: bool, after: EncodingCursor
) -> Iterator[tuple[EncodingCursor, Any]]:
    """Each document with its place. Finished files are not opened, and finished documents are only read."""
    for part in range(after.part, len(source.parts)):
        skipped = max(0, after.record) if part == after.part else 0
        for number, record in islice(enumerate(source.parts[part].records(field)), skipped, None):
            if isinstance(record, Conversation) != chat:
                raise ValueError(f"{record.where}: texts and conversations are mixed. Make each kind its own source.")
            place = EncodingCursor(part, number, _checksum(record))
            if (part, number) != (after.part, after.record):
                yield place, record
            elif place.checksum != after.checksum:
                raise ValueError(f"{source.name} has changed since it was first read. Run again to start anew.")
            elif after.joiner:
                yield after, record


def _checksum(record: Record) -> int:
    if isinstance(record, Conversation):
        return zlib.crc32(ascii(record.messages[-1]).encode())
    # A text file's blocks can be read only once, and its size and time tell whether it has changed.
    return zlib.crc32(record.blocks[0][:256].encode()) if isinstance(record.blocks, list) else 0


def _encode_texts(texts: Iterable[tuple[EncodingCursor, Text]], tokenizer: TextTokenizer) -> Iterator[EncodedPiece]:
    def jobs() -> Iterator[tuple[tuple[EncodingCursor, str], windows.TextWindow]]:
        for place, text in texts:
            if tokenizer.is_fast:
                start = place.joiner[0] if place.joiner else 0
                yield from (((place, text.where), window) for window in windows.windows(text.blocks, start))
            else:
                yield (place, text.where), windows.whole(text.blocks, text.where)

    end, joiner = [] if (eos := tokenizer.original.eos_token_id) is None else [eos], None
    results = _on_all_cores(lambda batch: windows.encode_windows(tokenizer, batch), jobs(), lambda each: len(each.text))
    for (place, where), encoded in results:
        joiner = joiner or windows.Joiner(tokenizer, where, *(place.joiner or ()))
        ids = joiner.add(encoded)
        if encoded.window.is_last:
            yield EncodedPiece(ids + end, None, place._replace(joiner=None))
            joiner = None
        elif ids:
            yield EncodedPiece(ids, None, place._replace(joiner=(joiner.start, joiner.given)))


def _encode_chats(
    chats: Iterable[tuple[EncodingCursor, Conversation]], tokenizer: TextTokenizer, name: str
) -> Iterator[EncodedPiece]:
    encoder, useless = ChatEncoder(tokenizer, name), 0
    jobs = (((place, chat.where), chat) for place, chat in chats)
    results = _on_all_cores(lambda batch: list(map(encoder.encode, batch)), jobs, lambda chat: len(str(chat.messages)))
    for (place, where), (ids, mask) in results:
        if any(mask):
            yield EncodedPiece(ids, mask, place)
        elif (useless := useless + 1) == 1:
            warnings.warn(f"{where} has no turn with the role 'assistant'. All such are left out.", stacklevel=1)


def _on_all_cores(
    work: Callable[[list[Job]], list[Result]], jobs: Iterable[tuple[Any, Job]], characters: Callable[[Job], int]
) -> Iterator[tuple[Any, Result]]:
    """Each job's label with its result, in order, and with only two batches for each core in memory.

    Threads are enough, because tokenizers release the interpreter's lock. Neither OMP_NUM_THREADS, which torchrun sets
    to 1, nor TOKENIZERS_PARALLELISM limits them.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    running: deque[tuple[list[Any], Future[list[Result]]]] = deque()
    with ThreadPoolExecutor(cores, "ringspan-tokenize") as pool:
        for batch in chain(_batches(jobs, characters), [[]]):
            if batch:
                running.append(([label for label, _ in batch], pool.submit(work, [job for _, job in batch])))
            while len(running) > (2 * cores if batch else 0):
                labels, future = running.popleft()
                yield from zip(labels, future.result(), strict=True)


def _batches(jobs: Iterable[tuple[Any, Job]], characters: Callable[[Job], int]) -> Iterator[list[tuple[Any, Job]]]:
    batch, size = [], 0
    for label, job in jobs:
        batch.append((label, job))
        size += characters(job)
        if size >= windows.STRIDE or len(batch) == _BATCH_JOBS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
