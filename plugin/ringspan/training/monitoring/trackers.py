"""Where the progress goes: the terminal and the trackers. None of them can stop the training, or hold it up."""

import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

from ringspan.comm.failures import fail_on_all_ranks, rank_and_world
from ringspan.files import storage
from ringspan.training.monitoring.log_upload import LogUpload

EXTRAS = {"tensorboard": "examples", "wandb": "wandb"}  # each tracker, and the extra that installs it
PATIENCE = 5.0  # seconds that a step waits for a tracker, while all other ranks wait for this one
PATIENCE_AT_THE_END = 60.0


class Tracker:
    """One of accelerate's trackers, called in a thread of its own, because a disk or a network may never answer."""

    def __init__(self, tracker: Any) -> None:
        self._tracker, self._has_warned = tracker, False
        self._calls: SimpleQueue[tuple[Future[None], str, tuple[Any, ...]]] = SimpleQueue()
        self._last: Future[None] | None = None
        self._failure: Exception | None = None
        threading.Thread(target=self._serve, name=f"ringspan-{tracker.name}", daemon=True).start()
        self._call("start")

    def log(self, scalars: dict[str, float], step: int) -> None:
        self._call("log", scalars, step)

    def close(self) -> None:
        finished = self._enqueue("finish", ())
        if wait([finished], PATIENCE_AT_THE_END).not_done:
            self._warn_once(f"did not finish in {PATIENCE_AT_THE_END:g} s, so its last numbers may be missing.")
        self._report_failure()

    def _call(self, method: str, *args: Any) -> None:
        """Call the tracker and wait, since the next step may be killed. One that is behind catches up alone."""
        is_behind = self._last is not None and not self._last.done()
        wait([self._enqueue(method, args)], 0 if is_behind else PATIENCE)
        self._report_failure()

    def _enqueue(self, method: str, args: tuple[Any, ...]) -> Future[None]:
        self._last = Future()
        self._calls.put((self._last, method, args))
        return self._last

    def _serve(self) -> None:
        method = None
        while method != "finish":
            done, method, args = self._calls.get()
            try:
                if self._failure is None:
                    getattr(self._tracker, method)(*args)
            except Exception as error:
                self._failure = error
            done.set_result(None)

    def _report_failure(self) -> None:
        if (error := self._failure) is not None:
            self._warn_once(f"failed, and the training goes on without it. {type(error).__name__}: {error}")

    def _warn_once(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(f"Logging to {self._tracker.name} {what}")


def check_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in EXTRAS]:
        raise ValueError(f"There is no tracker {unknown[0]!r}. Choose from {', '.join(EXTRAS)}.")


def start_trackers(
    names: Sequence[str], logs: Path | None, done: int, project: str | None, config: Mapping[str, Any] | None
) -> list[Tracker | LogUpload]:
    """Start the trackers. Every rank calls it, and only rank 0 gets any."""
    check_names(names)
    if not (wanted := [name for name in EXTRAS if name in names and (logs is not None or name != "tensorboard")]):
        return []
    made, uploads = [], []
    with fail_on_all_ranks(OSError):
        if logs is not None and storage.is_remote(logs) and rank_and_world()[0] == 0:
            uploads = [LogUpload(logs)]
            logs = uploads[0].folder
    listed, extras = " and ".join(wanted), ",".join(EXTRAS[name] for name in wanted)
    with fail_on_all_ranks(ImportError, f'Logging to {listed} needs `pip install "ringspan[{extras}]"`. '):
        if rank_and_world()[0] == 0:
            from ringspan.training.monitoring import backends  # it needs more than torch

            if "tensorboard" in wanted and logs is not None:
                made.append(backends.TensorBoard(logs, done))
            if "wandb" in wanted:
                made.append(backends.WandB(logs, done, project, config))
    return [*uploads, *map(Tracker, made)]  # they are closed from the last to the first


def print_line(line: str) -> None:
    """Print a line, and survive a standard output on a full disk or a closed pipe."""
    try:
        print(line, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        _warn(f"Standard output cannot be written, and the training goes on without it. {error}")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    try:
        sys.stderr.flush()
    except OSError:  # it often shares standard output's file
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Discard a broken stream's output, or the script's next `print` would raise and Python exit with 120."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # a stream may have no descriptor
        os.dup2(nowhere.fileno(), stream.fileno())
