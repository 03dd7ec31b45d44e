"""From a stage's sources to its rows for training and for validation."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from torch.distributed.device_mesh import DeviceMesh

from ringspan.training.documents import Documents
from ringspan.training.stream import PackedStream
from ringspan_patches.data.tokenizing import tokenize
from ringspan_patches.pretraining.record import Record, as_json
from ringspan_patches.pretraining.settings import PretrainSettings, Source, sources_of

_SAMPLE = 1024  # tokens that go into a fingerprint
_MOST_HELD_OUT = 0.1  # of one source among several, which may be small for its weight


@dataclass(frozen=True)
class Part:
    """A source's tokens, without those that are held out and with only those."""

    source: Source
    fingerprint: str
    training: Documents
    held_out: Documents | None


class Corpus:
    """A run's sources. Each is tokenized once, and what is held out of it stays so in all stages and resumes.

    Every rank makes every call.
    """

    def __init__(self, tokenizer: Any, cache: Path, record: Record) -> None:
        self._tokenizer, self._cache, self._record = tokenizer, cache, record
        self._tokenized: dict[object, Documents] = {}

    def parts(self, run: PretrainSettings) -> list[Part]:
        sources = sources_of(run.data, run)
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("Some sources of data have a weight and some have none. Give one to all, or to none.")
        if not (sources := [source for source in sources if source.weight != 0]):
            raise ValueError("data needs at least one source whose weight is not 0.")
        corpora = [self._tokenize(source) for source in sources]
        weights = [source.weight or documents.tokens for source, documents in zip(sources, corpora, strict=True)]
        shares = [weight / sum(weights) for weight in weights]
        return [self._part(run, *each) for each in zip(sources, corpora, shares, strict=True)]

    def validation(self, run: PretrainSettings) -> list[Documents]:
        if run.validation_data:
            return [self._tokenize(source) for source in sources_of(run.validation_data, run)]
        if held_out := [part.held_out for part in self.parts(run) if part.held_out]:
            return held_out
        raise ValueError("This run has trained on all of its data, so it cannot hold any out now. Set validation_data.")

    def _part(self, run: PretrainSettings, source: Source, documents: Documents, share: float) -> Part:
        fingerprint, held_out = _fingerprint(documents), self._record.held_out
        if fingerprint not in held_out:
            held_out[fingerprint] = self._to_hold_out(run, documents, share)
        if not held_out[fingerprint]:
            return Part(source, fingerprint, documents, None)
        try:
            return Part(source, fingerprint, *documents.hold_out(held_out[fingerprint]))
        except ValueError as error:
            raise ValueError(f"{source.path}: {error} Lower validation_tokens, or set validation_data.") from None

    def _to_hold_out(self, run: PretrainSettings, documents: Documents, share: float) -> int:
        if (stream := self._record.first_release) and (rest := documents.tokens - stream["tokens"]) > 0:
            trained_on, _ = documents.hold_out(rest)
            if zlib.crc32(trained_on.edges.numpy().data) == stream["checksum"]:
                return rest
        if run.validation_data:
            return 0
        tokens = max(run.validation_tokens, run.seq_len)
        return tokens if share == 1 else round(min(share * tokens, _MOST_HELD_OUT * documents.tokens))

    def _tokenize(self, source: Source) -> Documents:
        how: dict[str, Any] = {"format": source.format, "split": source.split, "subset": source.subset}
        if (key := (source.path, source.text_field, *how.values())) not in self._tokenized:
            field = cast(str, source.text_field)
            self._tokenized[key] = tokenize(source.path, self._tokenizer, self._cache, field, **how)
        return self._tokenized[key]


def _fingerprint(documents: Documents) -> str:
    """It stays the same when the files are moved. Stored runs rely on it."""
    sample = documents.read([(int(documents.edges[0]), min(_SAMPLE, documents.tokens))])
    checksum = zlib.crc32(sample.numpy().data, zlib.crc32(documents.edges.numpy().data))
    return f"{documents.tokens}-{checksum:08x}{'-masked' * documents.has_mask}"


def trained_on(validation: list[Documents], parts: list[Part]) -> list[str]:
    """The paths of the sources that are also validated on as a whole."""
    fingerprints = set(map(_fingerprint, validation))
    return [str(part.source.path) for part in parts if part.fingerprint in fingerprints]


def mix_of(parts: list[Part], run: PretrainSettings) -> list[Any]:
    """Stages with the same mix read on in one stream."""
    sources = [(part.fingerprint, part.source.weight, part.source.upsample) for part in parts]
    return as_json([run.packing, run.seed, *sources])


def has_read(mix: list[Any] | None, part: Part) -> bool:
    """Whether a stage with this mix had the source. Of a stage of the first release, nobody knows."""
    return mix is None or part.fingerprint in (fingerprint for fingerprint, *_ in mix[2:])


def training_stream(parts: list[Part], run: PretrainSettings, mesh: DeviceMesh, shuffle: int) -> PackedStream:
    weights = [part.source.weight for part in parts if part.source.weight is not None] or None
    documents, upsample = [part.training for part in parts], [part.source.upsample for part in parts]
    order = run.seed + shuffle, _packing(run)
    return PackedStream(documents, mesh, run.rows, run.seq_len, *order, weights=weights, upsample=upsample)


def validation_stream(corpora: list[Documents], run: PretrainSettings, mesh: DeviceMesh) -> PackedStream:
    length = max(2, min(run.seq_len, sum(documents.tokens for documents in corpora)))
    return PackedStream(corpora, mesh, run.rows, length, packing=_packing(run))


def _packing(run: PretrainSettings) -> Literal["cut", "whole"]:
    return cast(Literal["cut", "whole"], run.packing)
