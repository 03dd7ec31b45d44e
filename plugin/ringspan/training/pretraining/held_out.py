"""Knowing held-out documents again, whichever source they turn up in.

source A     | a a a | b b b : b b | c c c |        held out from the ":" on
source B     | d d | c c c | e | b b b b b |
no targets           c c c             b b
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training.tokens.documents import Documents

_SAMPLE = 1024  # tokens that go into a fingerprint
_SHORTEST = 8  # tokens. Any corpus may hold a shorter text by chance.
_MOST_COPIES = 20_000
_CHUNK, _READ = 4096, 2**20  # documents that a rank searches at a time, and tokens that it reads

Spans = list[list[int]]  # each one's start in the file, and its length


def fingerprint(documents: Documents) -> str:
    """Identify tokenized documents by their content, wherever the files are. Stored runs rely on it."""
    sample = documents.read([(documents.index.start, min(_SAMPLE, documents.tokens))])
    checksum = zlib.crc32(sample.numpy().data, documents.edges_checksum)
    return f"{documents.tokens}-{checksum:08x}{'-masked' * documents.has_mask}"


def checksums(documents: Documents, tokens: int) -> list[str]:
    """For each document in the last `tokens`: its length, how much of its end is held out, and the checksum of that."""
    _, held = documents.hold_out(tokens)
    sizes = held.spans(0, held.count).diff().tolist()
    lengths = documents.spans(documents.count - held.count, held.count).diff().tolist()  # the first may be cut
    texts = held.read([(held.index.start, held.tokens)]).split(sizes)
    listed = zip(lengths, sizes, texts, strict=True)
    return [f"{length} {size} {_checksum(text)}" for length, size, text in listed if size >= _SHORTEST]


def find_copies(documents: Documents, sought: dict[str, list[str]], name: str) -> dict[str, Spans]:
    """Where each list of `checksums` turns up. The ranks share the search, and read only documents of those lengths."""
    sizes: dict[int, set[int]] = defaultdict(set)  # by a document's length
    owners: dict[str, list[str]] = defaultdict(list)
    for source, listed in sought.items():
        for entry in listed:
            length, size = map(int, entry.split()[:2])
            sizes[length].add(size)
            owners[entry].append(source)
    mine: list[tuple[str, list[int]]] = []
    with fail_on_all_ranks(ValueError):
        for length, start, text in _candidates(documents, sizes):
            mine += [
                (source, [start, len(text)]) for source in owners.get(f"{length} {len(text)} {_checksum(text)}", ())
            ]
            if len(mine) > _MOST_COPIES:
                raise ValueError(
                    f"{name} has over {_MOST_COPIES:,} copies of documents that another source holds out. "
                    "Remove them, or set validation_data and start a new run."
                )
    found = sorted(each for theirs in gather_objects(mine) for each in theirs)
    return {source: [span for owner, span in found if owner == source] for source in sought}


def _candidates(documents: Documents, sizes: dict[int, set[int]]) -> Iterator[tuple[int, int, Tensor]]:
    """This rank's share of them: a document's length, where the end that may be held out starts, and its tokens."""
    (rank, world), lengths = rank_and_world(), torch.tensor(list(sizes), dtype=torch.int64)
    for first in range(rank * _CHUNK, documents.count, world * _CHUNK):
        edges = documents.spans(first, _CHUNK)
        fits = torch.isin(edges.diff(), lengths)
        ends = zip(edges.diff()[fits].tolist(), edges[1:][fits].tolist(), strict=True)
        pieces = [(length, end - size, size) for length, end in ends for size in sizes[length]]
        per_read = max(1, _READ // max((size for *_, size in pieces), default=1))
        for batch in (pieces[place : place + per_read] for place in range(0, len(pieces), per_read)):
            texts = documents.read([piece[1:] for piece in batch]).split([size for *_, size in batch])
            yield from ((length, start, text) for (length, start, _), text in zip(batch, texts, strict=True))


def _checksum(tokens: Tensor) -> str:
    return hashlib.blake2b(tokens.numpy().data, digest_size=8).hexdigest()
