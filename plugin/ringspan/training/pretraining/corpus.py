"""From a stage's sources to its rows for training and for validation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

from torch.distributed.device_mesh import DeviceMesh

from ringspan.files import storage
from ringspan.training.corpora.tokenizing import tokenize
from ringspan.training.pretraining import held_out, migration
from ringspan.training.pretraining.console import say
from ringspan.training.pretraining.record import Record, as_json
from ringspan.training.pretraining.settings import PretrainSettings, SourceSettings, sources_of, trained_sources
from ringspan.training.tokens.documents import Documents
from ringspan.training.tokens.stream import PackedStream

_HOW_TO_READ = "format", "split", "subset", "control_tokens"
_MOST_HELD_OUT = 0.1  # of one source among several, which may be small for its weight


@dataclass(frozen=True)
class SplitSource:
    """A source's tokens, without those that are held out and with only those."""

    source: SourceSettings
    fingerprint: str
    training: Documents
    held_out: Documents | None


class Corpus:
    """A run's sources. Each is tokenized once, and what is held out of it stays so in all stages and resumes.

    Every rank makes every call.
    """

    def __init__(self, tokenizer: Any, cache: Path, record: Record) -> None:
        self._tokenizer, self._cache, self._record = tokenizer, cache, record
        self._tokenized: dict[str, Documents] = {}

    def parts(self, run: PretrainSettings) -> list[SplitSource]:
        sources = trained_sources(run)
        corpora = [self._tokenize(source) for source in sources]
        weights = [source.weight or documents.tokens for source, documents in zip(sources, corpora, strict=True)]
        shares = [weight / sum(weights) for weight in weights]
        return [self._part(run, *each) for each in zip(sources, corpora, shares, strict=True)]

    def validation(self, run: PretrainSettings) -> list[Documents]:
        if run.validation_data:
            return [self._tokenize(source) for source in sources_of(run.validation_data, run)]
        if corpora := [part.held_out for part in self.parts(run) if part.held_out]:
            return corpora
        raise ValueError("This run has trained on all of its data, so it cannot hold any out now. Set validation_data.")

    def without_held_out(self, parts: list[SplitSource], may_search: bool) -> tuple[list[SplitSource], list[str]]:
        """The parts, with no target in a copy of a document that another source holds out, and a line about each.

        A stage that has begun does not search, so that its batches stay as they are.
        """
        kept, lines = [], []
        for part in parts:
            copies = self._record.copies.setdefault(part.fingerprint, {})
            others = self._record.held_out_checksums.keys() - {part.fingerprint, *copies}
            if others and may_search:
                sought = {other: self._record.held_out_checksums[other] for other in sorted(others)}
                copies |= held_out.find_copies(self._tokenize(part.source), sought, str(part.source.path))
            if spans := sorted({(start, size) for found in copies.values() for start, size in found}):
                lines.append(f"{len(spans):,} documents of {part.source.path} are held out, so they have no targets.")
            kept.append(replace(part, training=part.training.without_targets(spans)) if spans else part)
        return kept, lines

    def _part(self, run: PretrainSettings, source: SourceSettings, documents: Documents, share: float) -> SplitSource:
        fingerprint, record = held_out.fingerprint(documents), self._record
        if fingerprint not in record.held_out:
            self._refuse_a_changed_source(run, source)
            record.held_out[fingerprint] = self._to_hold_out(run, documents, share)
        if not (tokens := record.held_out[fingerprint]):
            return SplitSource(source, fingerprint, documents, None)
        try:
            part = SplitSource(source, fingerprint, *documents.hold_out(tokens))
        except ValueError as error:
            raise ValueError(f"{source.path}: {error} Lower validation_tokens, or set validation_data.") from None
        checksums = held_out.checksums(documents, tokens)
        if record.held_out_checksums.setdefault(fingerprint, checksums) != checksums:
            raise ValueError(f"The data has changed: {source.path} holds out other documents now. Restore it.")
        return part

    def _refuse_a_changed_source(self, run: PretrainSettings, source: SourceSettings) -> None:
        """Refuse a source that has changed since its end was held out, or validation data would be trained on."""
        for earlier, fingerprint in self._record.sources_read():
            if earlier.key == source.key and self._record.held_out.get(fingerprint) and not run.validation_data:
                raise ValueError(
                    f"The data has changed: {source.path} is not what it was when the run held out its end for "
                    "validation. Restore it, and give new documents a path of their own in a further stage. "
                    "Or set validation_data in such a stage."
                )

    def _to_hold_out(self, run: PretrainSettings, documents: Documents, share: float) -> int:
        if tokens := migration.tokens_held_out(self._record, documents):
            return tokens
        if run.validation_data:
            return 0
        tokens = max(run.validation_tokens, run.seq_len)
        return tokens if share == 1 else round(min(share * tokens, _MOST_HELD_OUT * documents.tokens))

    def _tokenize(self, source: SourceSettings) -> Documents:
        if source.key not in self._tokenized:
            path: str | Path = source.path
            if (kept := self._record.token_folders.get(source.key)) and storage.exists(self._cache / kept):
                path = self._cache / kept
                say(f"The run goes on with the tokens that it began with, in {path}. {source.path} is not read again.")
                source_options: dict[str, Any] = {}
            else:
                source_options = {name: getattr(source, name) for name in _HOW_TO_READ}
            field = cast(str, source.text_field)
            self._tokenized[source.key] = tokenize(path, self._tokenizer, self._cache, field, **source_options)
        return self._tokenized[source.key]


def trained_on(validation: list[Documents], parts: list[SplitSource]) -> list[str]:
    """The paths of the sources that are also validated on as a whole."""
    fingerprints = set(map(held_out.fingerprint, validation))
    return [str(part.source.path) for part in parts if part.fingerprint in fingerprints]


def mix_of(parts: list[SplitSource], run: PretrainSettings) -> list[Any]:
    """Identify a stage's data mix. Stages with the same mix continue one stream."""
    sources = [(part.fingerprint, part.source.weight, part.source.upsample) for part in parts]
    return as_json([run.packing, run.seed, *sources])


def has_read(mix: list[Any] | None, part: SplitSource) -> bool:
    """Whether a stage with this mix had the source. A stage with no recorded mix may have had any."""
    return mix is None or part.fingerprint in (fingerprint for fingerprint, *_ in mix[2:])


def training_stream(parts: list[SplitSource], run: PretrainSettings, mesh: DeviceMesh, shuffle: int) -> PackedStream:
    weights = [part.source.weight for part in parts if part.source.weight is not None] or None
    documents, upsample = [part.training for part in parts], [part.source.upsample for part in parts]
    order = run.seed + shuffle, _packing(run)
    return PackedStream(documents, mesh, run.rows, run.seq_len, *order, weights=weights, upsample=upsample)


def validation_stream(corpora: list[Documents], run: PretrainSettings, mesh: DeviceMesh) -> PackedStream:
    length = max(2, min(run.seq_len, sum(documents.tokens for documents in corpora)))
    return PackedStream(corpora, mesh, run.rows, length, packing=_packing(run))


def _packing(run: PretrainSettings) -> Literal["cut", "whole"]:
    return cast(Literal["cut", "whole"], run.packing)
