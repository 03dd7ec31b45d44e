"""Where documents begin and end. A corpus may have billions, so their edges stay on disk and are looked up there."""

import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ringspan.files.checked_file import BLOCK, CheckedFile, Stretch

CHUNK = 1 << 16  # edges that are read at once. They fit the processor's cache.
EDGES_IN_BLOCK = BLOCK // 8


class EdgeStore(Protocol):
    @property
    def count(self) -> int: ...

    def read(self, pieces: Iterable[Stretch]) -> np.ndarray: ...

    def prefix_checksum(self, count: int) -> int: ...


class EdgesInMemory:
    def __init__(self, edges: np.ndarray) -> None:
        self._edges, self.count = np.ascontiguousarray(edges, np.int64), len(edges)

    def read(self, pieces: Iterable[Stretch]) -> np.ndarray:
        return np.concatenate([self._edges[start : start + length] for start, length in pieces])

    def prefix_checksum(self, count: int) -> int:
        return zlib.crc32(self._edges[:count].data)


class UncheckedEdges:
    """A file without checksums. One pass makes sure that its edges rise, and notes a checksum after each chunk."""

    def __init__(self, file: CheckedFile) -> None:
        self._file, self.count, self._checksums = file, file.count, [0]
        for first in range(0, file.count, CHUNK):
            edges = file.read([(first, CHUNK + 1)])
            if (edges[1:] <= edges[:-1]).any():
                raise file.damaged("its offsets do not rise")
            self._checksums.append(zlib.crc32(edges[:CHUNK].data, self._checksums[-1]))

    def read(self, pieces: Iterable[Stretch]) -> np.ndarray:
        return self._file.read(pieces)

    def prefix_checksum(self, count: int) -> int:
        chunks, rest = divmod(count, CHUNK)
        return zlib.crc32(self.read([(chunks * CHUNK, rest)]).data, self._checksums[chunks])


@dataclass(frozen=True)
class Edges:
    """The `documents` from `first` on in a store, within the tokens from `start` to `end`. That may cut the outer two.

    stored    0     3 4         9     12
    these             4 [5      9  11]         first=2, documents=2, start=5, end=11
    """

    store: EdgeStore
    first: int
    documents: int
    start: int
    end: int

    @classmethod
    def all_of(cls, store: EdgeStore) -> "Edges":
        start, end = store.read([(0, 1), (store.count - 1, 1)]).tolist()
        return cls(store, 0, store.count - 1, start, end)

    def read(self, runs: Iterable[Stretch]) -> np.ndarray:
        """For each run, given by its first document and a count, one edge more than it has documents. End to end."""
        pieces = [(self.first + first, min(count, self.documents - first) + 1) for first, count in runs]
        edges = self.store.read(pieces)
        # Only the first and the last edge can lie outside, so most reads need no clipping.
        is_outer = any(first == self.first or first + count > self.first + self.documents for first, count in pieces)
        return edges.clip(self.start, self.end) if is_outer else edges

    def near(self, documents: np.ndarray, count: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Read the edges of `count` documents from each of the sorted `documents` on, in few and bounded reads.

        Yields:
            A slice of `documents`, the edges that were read for it, and the index there of each one's first edge.
        """
        reach = count + EDGES_IN_BLOCK  # to read on through a smaller gap is cheaper than another read
        read_before = np.minimum(np.diff(documents, prepend=documents[:1]), reach).cumsum()
        begin = 0
        while begin < len(documents):
            end = int(read_before.searchsorted(read_before[begin] + 2 * CHUNK))
            some = documents[begin:end]
            opens_run = np.diff(some, prepend=-reach - 1) > reach
            firsts, run_of = some[opens_run], opens_run.cumsum() - 1
            counts = some[np.roll(opens_run, -1)] + count - firsts
            offsets = (counts + 1).cumsum() - (counts + 1) - firsts
            edges = self.read(zip(firsts.tolist(), counts.tolist(), strict=True))
            yield slice(begin, end), edges, some + offsets[run_of]
            begin = end

    def locate(self, documents: np.ndarray) -> np.ndarray:
        """[2, documents]: the start and the length of each, in the given order."""
        order, found = documents.argsort(), np.empty((2, len(documents)), np.int64)
        for some, edges, places in self.near(documents[order], 1):
            found[:, order[some]] = edges[places], edges[places + 1] - edges[places]
        return found

    def split(self, cut: int) -> tuple["Edges", "Edges"]:
        """Split these documents into those before the token `cut`, and those from it on."""
        begun = bisect_left(range(self.documents), cut, key=lambda document: self.read([(document, 0)])[0])
        ended = begun - int(self.read([(begun, 0)])[0] > cut)
        after = replace(self, first=self.first + ended, documents=self.documents - ended, start=cut)
        return replace(self, documents=begun, end=cut), after

    def checksum(self) -> int:
        """The CRC-32 of all these edges. If they begin where the store does, it knows that of all but the last."""
        if self.first == 0 and self.start == self.store.read([(0, 1)])[0]:
            return zlib.crc32(np.int64(self.end).tobytes(), self.store.prefix_checksum(self.documents))
        checksum = 0
        for first in range(0, self.documents + 1, CHUNK):
            checksum = zlib.crc32(self.read([(first, CHUNK - 1)]).data, checksum)
        return checksum
