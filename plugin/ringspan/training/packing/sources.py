"""The sources of a stream: which documents an epoch of each holds, and each one's share of the tokens."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan.training.packing.shuffle import shuffled
from ringspan.training.packing.tiers import make_tiers
from ringspan.training.tokens.documents import Documents

Upsample = Mapping[int, float]  # from a least length to how often an epoch holds such a document

_LARGEST_FACTOR = 1000


class DocumentPiece(NamedTuple):
    """A document, or a part of one."""

    source: int
    start: int  # in the source's file
    size: int


Row = list[DocumentPiece]


def seed_of(*parts: object) -> int:
    """Derive a seed that is the same in every process, which Python's `hash` would not be."""
    return zlib.crc32(" ".join(map(str, parts)).encode())


class Cursor(NamedTuple):
    """How far a source has been read."""

    entry: int = 0  # counted on through all epochs
    offset: int = 0  # in that entry's document, if it is begun
    drawn: int = 0  # tokens


class ShuffledSource:
    """An epoch is a list of *entries*, each of which names a document. Upsampling lists a document more than once.

    lengths                  9  2  8  3  7  9
    entries at {5: 1.5}      2 3 | 9 9 8 7 7 9        in the next epoch, perhaps      2 3 | 9 8 8 7 9 9
    """

    def __init__(self, documents: Documents, upsample: Upsample | None = None) -> None:
        self.documents, self.upsample = documents, _checked_upsample(upsample)
        self._tiers = make_tiers(documents.index, self.upsample) if self.upsample else []
        self.entries = sum(tier.entries for tier in self._tiers) if self.upsample else documents.count
        if not self.entries:
            raise ValueError(f"upsample={upsample} leaves no document of {documents.folder}. Raise a factor.")

    @cached_property
    def epoch_tokens(self) -> float:
        """The mean tokens in an epoch. A fractional factor picks other documents in each one."""
        if not self.upsample:
            return self.documents.tokens
        return sum(tier.tokens * tier.entries / tier.members for tier in self._tiers)

    def shuffled(self, first: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """`locate` for `count` entries in their shuffled order, from `first` on. They may span several epochs."""
        entries = torch.arange(first, first + count)
        epochs = entries // self.entries
        return self.locate(shuffled(entries % self.entries, self.entries, epochs + seed), epochs)

    def locate(self, entries: Tensor, epochs: Tensor) -> tuple[Tensor, Tensor]:
        """Where the document of each entry starts in the file, and its length."""
        if not self.upsample:
            starts, sizes = torch.from_numpy(self.documents.index.locate(entries.numpy()))
            return starts, sizes
        found, first = entries.new_empty(2, len(entries)), 0
        for tier in self._tiers:
            inside = (entries >= first) & (entries < first + tier.entries)
            # Even steps through the members. Their start moves with the epoch, so that all get their turn.
            phase = (epochs[inside].double() * (math.sqrt(5) - 1) / 2).frac()
            members = ((entries[inside] - first + phase) * (tier.members / tier.entries)).long()
            found[:, inside] = torch.from_numpy(tier.locate(members.clamp_(max=tier.members - 1).numpy()))
            first += tier.entries
        return found[0], found[1]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a resumed stream must find unchanged. All lengths count, and a sample of the tokens and the mask."""
        return {
            "tokens": self.documents.tokens,
            "checksum": self.documents.edges_checksum,
            "sample": self.documents.sample_checksum,
            "upsample": self.upsample,
        }


def make_sources(
    documents: Documents | Sequence[Documents], upsample: Upsample | Sequence[Upsample | None] | None
) -> list[ShuffledSource]:
    """Check the arguments of `PackedStream`, and make its sources from them."""
    corpora = list(documents) if isinstance(documents, Sequence) else [documents]
    if not corpora or not all(isinstance(each, Documents) for each in corpora):
        raise ValueError(f"documents must be a `Documents` or a list of them, as from `tokenize`, not {documents!r}.")
    factors: list[Any] = list(upsample) if isinstance(upsample, list | tuple) else [upsample] * len(corpora)
    if len(factors) != len(corpora):
        raise ValueError(f"upsample lists {len(factors)} mappings for {len(corpora)} sources. Give one for each.")
    return [ShuffledSource(*each) for each in zip(corpora, factors, strict=True)]


def token_shares(sources: Sequence[ShuffledSource], weights: Sequence[float] | None) -> list[float]:
    """Return each source's fraction of the tokens. Without weights, all finish an epoch at the same time."""
    if weights is None:
        weights = [source.epoch_tokens for source in sources]
    elif not isinstance(weights, Sequence) or len(weights) != len(sources):
        raise ValueError(f"weights must list one number for each of the {len(sources)} sources, not {weights!r}.")
    elif not all(_is_number(weight) and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ValueError(f"weights must be finite numbers of at least 0, and not all 0, but are {weights!r}.")
    total = math.fsum(weights)
    return [float(f"{weight / total:.15g}") for weight in weights]  # so that 7:3 and 0.7:0.3 are the same mix


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _checked_upsample(upsample: Any) -> dict[int, float]:
    """Check `upsample`, and return it in order of length. It is empty if it changes nothing."""
    if upsample is None:
        return {}
    if not isinstance(upsample, Mapping) or not all(
        _is_number(least, Integral) and least >= 0 and _is_number(factor) and 0 <= factor <= _LARGEST_FACTOR
        for least, factor in upsample.items()
    ):
        raise ValueError(
            f"upsample must map whole numbers of tokens to factors from 0 to {_LARGEST_FACTOR}, "
            f"as in {{32768: 4}}, but is {upsample!r}."
        )
    if all(factor == 1 for factor in upsample.values()):
        return {}
    return {int(least): float(upsample[least]) for least in sorted(upsample)}
