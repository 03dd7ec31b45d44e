"""Running checks on ranks of their own, so that a crash, a CUDA fault or a hang costs only one check."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ringspan_patches.commands.check.job import Job
from ringspan_patches.commands.check.rank import Done, serve
from ringspan_patches.commands.check.results import Check, Result

START_METHOD = "spawn"  # CUDA does not survive a fork
_SECONDS_TO_EXIT = 10


class RankFailure(Exception):
    """A rank raised, died or hung."""

    def __init__(self, text: str, traceback: str | None = None) -> None:
        super().__init__(text)
        self.traceback = traceback

    def result_of(self, check: Check) -> Result:
        return Result(check.name, "skipped" if check.is_peer else "failed", str(self), {"traceback": self.traceback})


def run_checks(checks: Sequence[Check], job: Job, deadline: float, patience: float, fresh: bool) -> Iterator[Result]:
    """Nothing runs past `deadline`, on the monotonic clock. Ranks that are silent for `patience` seconds have hung.

    One set of ranks runs check after check, because starting is slow. New ones start after a failure, which may
    have left messages in flight or broken the CUDA context. With `fresh`, they start for every check.
    """
    ranks = Ranks(job)
    try:
        for check in checks:
            if missing := missing_packages(check.needs):
                yield Result(check.name, "skipped", missing)
                continue
            results: dict[str, Result] = {}
            try:
                for result in ranks.run(check, patience, deadline):
                    if result.name not in results or result.status == "failed":
                        results[result.name] = result
            except RankFailure as failure:
                ranks.kill()
                yield from results.values()
                yield failure.result_of(check)
                continue
            yield from results.values()
            if fresh:
                ranks.dismiss()
        ranks.dismiss()
    finally:
        ranks.kill()


def missing_packages(needs: Sequence[str]) -> str | None:
    missing = [name for name in needs if find_spec(name) is None]
    extra = ', which comes with: pip install "ringspan[deepspeed]"' if "deepspeed" in missing else ""
    return f"it needs the package {' and '.join(missing)}{extra}" if missing else None


class Ranks:
    """The processes of one job. They start with the first check, and again with the first after they have ended."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    def run(self, check: Check, patience: float, deadline: float) -> Iterator[Result]:
        """The results of all ranks, as they come."""
        if time.monotonic() >= deadline:
            raise RankFailure("it did not run, because the part's time was up")
        if not self._processes:
            self._start()
        self._tell_all((check, patience))
        busy = dict(enumerate(self._pipes))
        while busy:
            seconds = max(0.0, min(patience, deadline - time.monotonic()))
            if not (ready := wait(list(busy.values()), seconds)):
                reason = f"hung for {patience:.0f} s" if seconds == patience else "ran past the part's time"
                raise RankFailure(f"rank {', '.join(map(str, busy))} {reason}")
            # All are read before any is judged: a rank's death is the cause of what the others raise.
            messages = {rank: self._receive(rank) for rank, pipe in busy.items() if pipe in ready}
            for rank, message in messages.items():
                if isinstance(message, Result):
                    yield message
                elif message.error:
                    raise RankFailure(f"rank {rank} raised {message.error}", message.traceback)
                else:
                    del busy[rank]

    def dismiss(self) -> None:
        """Let idle ranks close their groups and exit."""
        self._tell_all(None)
        self._wait_for_exits()
        self.kill()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()  # a rank that waits inside NCCL or the driver heeds no gentler signal
        self._wait_for_exits()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        # A new folder, so that these ranks do not read the addresses of earlier ones.
        job = replace(self._job, folder=Path(tempfile.mkdtemp(dir=self._job.folder)))
        context: Any = multiprocessing.get_context(START_METHOD)
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, job, theirs))
            process.start()
            theirs.close()  # so that the rank's death closes the pipe
            self._processes.append(process)
            self._pipes.append(ours)

    def _tell_all(self, order: object) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `_receive` reports a dead rank
                pipe.send(order)

    def _receive(self, rank: int) -> Result | Done:
        try:
            return self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(_SECONDS_TO_EXIT)
            raise RankFailure(f"rank {rank} died with exit code {self._processes[rank].exitcode}") from None

    def _wait_for_exits(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))
