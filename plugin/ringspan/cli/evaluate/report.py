"""The figures and their caveats, as JSON. The table and the picture are made from this alone."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from ringspan.cli.evaluate.job import EvalJob, Subject

Report = dict[str, Any]

LABELS = "AB"
_MOST_BUCKETS = 16
_FEW_DOCUMENTS = 5


@dataclass(frozen=True)
class DocumentScore:
    losses: Tensor  # [tokens - 1], of the tokens from position 1 on

    def __str__(self) -> str:
        return f"document of {len(self.losses) + 1:,} tokens: loss {self.losses.mean():.3f}"


@dataclass(frozen=True)
class NeedleScore:
    length: int
    depth: int
    position: int
    code: str
    found: bool
    logprob: float

    def __str__(self) -> str:
        return f"needle in {self.length:,} tokens at depth {self.depth}%: {'found' if self.found else 'missed'}"


Score = DocumentScore | NeedleScore


@dataclass
class _Bucket:
    """The tokens at positions from `start` up to `stop`, in all documents so far."""

    start: int
    stop: int
    tokens: int = 0
    documents: int = 0
    total: float = 0.0

    def add(self, score: DocumentScore) -> None:
        losses = score.losses[max(self.start - 1, 0) : self.stop - 1]  # nothing predicts position 0
        self.tokens += len(losses)
        self.documents += bool(len(losses))
        self.total += float(losses.double().sum())

    def as_json(self) -> Report:
        loss = _finite(self.total / self.tokens) if self.tokens else None
        return {
            "start": self.start,
            "stop": self.stop,
            "tokens": self.tokens,
            "documents": self.documents,
            "loss": loss,
        }


class Tally:
    """One model's results so far."""

    def __init__(self, job: EvalJob, subject: Subject) -> None:
        self.subject, self.rows = subject, 0
        self.label = LABELS[job.subjects.index(subject)]
        self._buckets = [_Bucket(*edges) for edges in pairwise(_bucket_edges(job))] if subject.documents else []
        self._cells: dict[tuple[int, int], list[NeedleScore]] = {}

    @property
    def is_complete(self) -> bool:
        return self.rows == len(self.subject.documents) + len(self.subject.needles)

    def add(self, score: Score) -> None:
        self.rows += 1
        if isinstance(score, NeedleScore):
            self._cells.setdefault((score.length, score.depth), []).append(score)
        else:
            for bucket in self._buckets:
                bucket.add(score)

    def as_json(self) -> Report:
        return {
            "label": self.label,
            "name": self.subject.source.name,
            "dtype": self.subject.dtype,
            "trained_context": self.subject.trained_context,
            "chat_template": self.subject.uses_chat_template,
            "loss_by_position": [bucket.as_json() for bucket in self._buckets],
            "needles": [_cell(scores) for _, scores in sorted(self._cells.items())],
        }


def make_report(job: EvalJob, tallies: list[Tally], setup: Report) -> Report:
    """Put all results into the report. `setup` says what the job runs on."""
    models, complete = [tally.as_json() for tally in tallies], all(tally.is_complete for tally in tallies)
    notes = [] if complete else ["The run did not finish, so some figures are missing or rest on fewer sequences."]
    for model in models:
        means = [bucket["loss"] for bucket in model["loss_by_position"] if bucket["tokens"]]
        if None in means + [cell["logprob"] for cell in model["needles"]]:
            notes.append(
                f"{model['label']} gave values that are not finite. Check its weights, or try another --dtype."
            )
    return {
        "complete": complete,
        **setup,
        "data": job.data,
        "seed": job.seed,
        "lengths": job.lengths,
        "depths": job.depths,
        "tokenizers_differ": job.tokenizers_differ,
        "models": models,
        "notes": notes + caveats(job),
    }


def caveats(job: EvalJob) -> list[str]:
    """What is known before the work, and changes how its figures should be read."""
    notes = [] if job.data else ["Without --data there is no loss by position, and the haystack is built-in filler."]
    labels: dict[str, list[str]] = {}  # by note, so that one which holds for both models is given once
    for label, subject in zip(LABELS, job.subjects, strict=False):
        for note in _caveats_of(subject, job):
            labels.setdefault(note, []).append(label)
    notes += [note if len(whose) == len(job.subjects) else f"{whose[0]}: {note}" for note, whose in labels.items()]
    if job.tokenizers_differ:
        notes.append(
            "The tokenizers differ, so a length or a position stands for different amounts of text. The losses are "
            "per token: compare the curves' shapes, and not their heights. The needles hold the same codes, so the "
            "numbers found and the answers' log-probabilities can be compared."
        )
    if job.subjects[0].uses_chat_template != job.subjects[-1].uses_chat_template:
        notes.append("Only one model is asked through a chat template. With --no-chat-template, both are asked alike.")
    return notes


def _caveats_of(subject: Subject, job: EvalJob) -> list[str]:
    notes, longest = [], job.lengths[-1]
    if longest < (subject.trained_context or 0) // 2:
        notes.append(f"The lengths stop well short of the trained context, {subject.trained_context:,}. See --lengths.")
    if not (sizes := sorted(map(len, subject.documents), reverse=True)):
        return notes
    if sizes[0] < longest:
        notes.append(f"The longest document has {sizes[0]:,} tokens, so the loss does not reach {longest:,}.")
    if len(sizes) < _FEW_DOCUMENTS:
        count = "one document" if len(sizes) == 1 else f"{len(sizes)} documents"
        notes.append(f"The loss rests on {count}, so it follows the text as much as the position.")
    elif thin := [edge for edge in _bucket_edges(job) if sizes[_FEW_DOCUMENTS - 1] <= edge < sizes[0]]:
        notes.append(
            f"Fewer than {_FEW_DOCUMENTS} documents go past position {thin[0]:,}, so from there the loss follows "
            "their text as much as the position."
        )
    if subject.needles and any(each.edges[2] - each.edges[0] > len(each.haystack) for each in subject.needles):
        notes.append(f"The documents have {sum(sizes):,} tokens in all, so longer haystacks repeat them.")
    return notes


def _bucket_edges(job: EvalJob) -> list[int]:
    """Equal buckets whose width is a power of two. None straddles the end of a trained context."""
    longest = job.lengths[-1]
    width = max(2, 2 ** math.ceil(math.log2(longest / _MOST_BUCKETS)))
    contexts = [min(subject.trained_context or longest, longest) for subject in job.subjects]
    return sorted({*range(0, longest, width), *contexts, longest})


def _cell(scores: list[NeedleScore]) -> Report:
    """The needles of one length and depth."""
    trials = [asdict(score) | {"logprob": _finite(score.logprob)} for score in scores]
    return {
        "length": scores[0].length,
        "depth": scores[0].depth,
        "found": sum(score.found for score in scores),
        "tried": len(scores),
        "logprob": _finite(sum(score.logprob for score in scores) / len(scores)),
        "trials": [{name: trial[name] for name in ("code", "position", "found", "logprob")} for trial in trials],
    }


def _finite(value: float) -> float | None:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return value if math.isfinite(value) else None
