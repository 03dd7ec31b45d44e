"""Rank 0's part: what is printed, and the files, which are kept up to date in case the job is ended."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from torch.distributed.device_mesh import DeviceMesh

from ringspan.cli.evaluate.job import EvalJob, Subject
from ringspan.cli.evaluate.report import Report, Score, Tally, caveats, make_report
from ringspan.cli.evaluate.table import as_note, as_text, printable
from ringspan.files import atomic

_JSON, _TEXT, _PICTURE = _FILES = "eval.json", "eval.txt", "eval.png"


def check_folder(folder: Path) -> None:
    """Make the output folder, and fail now if the results cannot be written to it."""
    remedy = "Name another folder with --output."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write to the folder {folder}: {error.strerror}. {remedy}") from error
    for name in _FILES:
        if (folder / name).is_dir():
            raise ValueError(f"Cannot write {folder / name}, which is a folder. {remedy}")


class EvalOutput:
    """Prints and writes the results. An earlier run's files stay until this one has a result."""

    def __init__(self, job: EvalJob, mesh: DeviceMesh) -> None:
        self._job, self._can_draw = job, find_spec("matplotlib") is not None
        self._setup = {"device": mesh.device_type, "cp": mesh["cp"].size(), "dp": mesh["dp"].size()}
        self._tallies = {subject: Tally(job, subject) for subject in job.subjects}
        self._report: Report | None = None

        names = " and ".join(printable(subject.source.name) for subject in job.subjects)
        where = "cp={cp}, dp={dp} on {device}".format(**self._setup)
        notes = caveats(job)  # now as well, so that nobody waits for figures that they cannot use
        if not self._can_draw:
            notes.append('The picture needs matplotlib. Install it with: pip install "ringspan[plot]"')
        heading = f"{names}, {where}, up to {job.lengths[-1]:,} tokens"
        print(heading, *map(as_note, notes), sep="\n", file=sys.stderr, flush=True)

    def label(self, subject: Subject) -> str:
        return self._tallies[subject].label

    def add(self, subject: Subject, scores: list[Score]) -> None:
        if self._report is None:  # an earlier run's picture would pass for this one's
            (self._job.output / _PICTURE).unlink(missing_ok=True)
        for score in scores:
            self._tallies[subject].add(score)
        self._report = make_report(self._job, list(self._tallies.values()), self._setup)
        with self._replacing(_JSON) as draft:
            draft.write_text(json.dumps(self._report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        with self._replacing(_TEXT) as draft:
            draft.write_text(as_text(self._report) + "\n", encoding="utf-8")

    def draw(self) -> None:
        if self._report and self._can_draw:
            from ringspan.cli.evaluate.plot import draw

            with self._replacing(_PICTURE) as draft:
                draw(self._report, draft)

    def finish(self) -> None:
        if self._report:
            print(f"\n{as_text(self._report)}", flush=True)
            self.draw()
            written = ", ".join(name for name in _FILES if (self._job.output / name).exists())
            print(f"\nWrote {written} to {printable(self._job.output)}", flush=True)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        """Write a file atomically, so that a rank that is killed leaves the last complete version."""
        file = self._job.output / name
        try:
            with atomic.replacing(file) as draft:
                yield draft
        except OSError as error:
            raise ValueError(f"Cannot write {file}: {error.strerror}. Name another folder with --output.") from error
