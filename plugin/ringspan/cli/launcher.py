"""Ranks on this machine for a command that no launcher has started, and the exit codes that such commands share.

A rank that fails says so and stays, until the command ends them all. If it left, the others would fail for want of
an answer, and bury the cause.
"""

import faulthandler
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ringspan.errors import UnsupportedError
from ringspan.training.launcher import end_with_parent

FAILED, REFUSED = 2, 3  # argparse, too, fails with 2
START_METHOD = "spawn"  # CUDA does not survive a fork
_SECONDS_TO_EXIT = 10


class RanksFailed(RuntimeError):
    """A rank raised, died or hung.

    Attributes:
        kind: The class of what it raised, if it raised.
        rank, traceback: Of that.
        exit_code: Its exit code, if it died.
    """

    kind: type[BaseException] | None = None
    rank: int | None = None
    traceback: str | None = None
    exit_code: int | None = None

    def with_its_rank(self) -> str:
        return f"rank {self.rank} raised {self.kind.__name__}: {self}" if self.kind else str(self)

    def is_a(self, *kinds: type[BaseException]) -> bool:
        return self.kind is not None and issubclass(self.kind, kinds)


class _Done(NamedTuple):
    """A rank's last message about some work."""

    failure: RanksFailed | None = None


class Ranks:
    """The processes of one job. They start with the first work, and again with the first after they have ended.

    Args:
        count: How many ranks.
        gpus: How many GPUs they have between them. With 0 they run on the CPU.
        prepare: Each calls it with its rank, before it joins the others.
    """

    def __init__(self, count: int, gpus: int, prepare: Callable[[int], None]) -> None:
        self._count, self._gpus, self._prepare = count, gpus, prepare
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def run(
        self, work: Callable[[], Iterable[Any]], patience: float = math.inf, deadline: float = math.inf
    ) -> Iterator[Any]:
        """What `work` yields on all ranks, as it comes. Ranks that are silent for `patience` seconds have hung."""
        if time.monotonic() >= deadline:
            raise RanksFailed("it did not run, because the part's time was up")
        if not self._processes:
            self._start()
        self._tell_all(work)
        busy = dict(enumerate(self._pipes))
        while busy:
            seconds = max(0.0, min(patience, deadline - time.monotonic()))
            if not (ready := wait(list(busy.values()), None if seconds == math.inf else seconds)):
                reason = f"hung for {patience:.0f} s" if seconds == patience else "ran past the part's time"
                raise RanksFailed(f"rank {', '.join(map(str, busy))} {reason}")
            # All are read before any is judged: a rank's death is the cause of what the others raise.
            messages = {rank: self._receive(rank) for rank, pipe in busy.items() if pipe in ready}
            for rank, message in messages.items():
                if not isinstance(message, _Done):
                    yield message
                elif message.failure:
                    raise message.failure
                else:
                    del busy[rank]

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def dismiss(self) -> None:
        """Let idle ranks close their groups and exit."""
        self._tell_all(None)
        self._wait_for_exits()
        self.kill()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()  # a rank that waits inside NCCL or the driver heeds no gentler signal
        self._wait_for_exits()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ringspan-", ignore_cleanup_errors=True)
        context: Any = multiprocessing.get_context(START_METHOD)
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            join = partial(_join, rank, self._count, self._gpus, self._prepare, f"{self._folder.name}/store")
            process = context.Process(target=_serve, args=(rank, join, theirs))
            process.start()
            theirs.close()  # so that the rank's death closes the pipe
            self._processes.append(process)
            self._pipes.append(ours)

    def _tell_all(self, work: object) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `_receive` reports a dead rank
                pipe.send(work)

    def _receive(self, rank: int) -> Any:
        try:
            return self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(_SECONDS_TO_EXIT)
        code = self._processes[rank].exitcode
        cause = f" ({signal.Signals(-code).name})" if code and code < 0 else ""
        failure = RanksFailed(f"rank {rank} died with exit code {code}{cause}")
        failure.exit_code = code
        raise failure

    def _wait_for_exits(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))


def run_on_own_ranks(work: Callable[[], int], ranks: int, device: str) -> int:
    """Call `work` on new processes that form a world on this machine, and return rank 0's exit code.

    Raises:
        UnsupportedError: The first rank to fail raised it.
        RanksFailed: That rank raised anything else, or died.
    """
    own = Ranks(ranks, ranks if device == "cuda" else 0, _quieten)
    try:
        (code,) = own.run(partial(result_of_rank_0, work))
        own.dismiss()
        return code
    except RanksFailed as failure:
        if failure.is_a(UnsupportedError):
            raise UnsupportedError(str(failure)) from None
        if failure.kind and not failure.is_a(ValueError, RanksFailed):  # those explain themselves
            raise RanksFailed(failure.with_its_rank()) from None
        raise
    finally:
        own.kill()


def result_of_rank_0(work: Callable[[], Any]) -> list[Any]:
    """Call `work`, and return a list of its result on rank 0 and an empty one elsewhere, for `Ranks.run`."""
    return [work()] * (dist.get_rank() == 0)


def quiet_transformers() -> None:
    """Turn off transformers' warnings and progress bars, which every rank would repeat."""
    import transformers  # it takes seconds, which a command that only starts ranks need not spend

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _quieten(rank: int) -> None:
    quiet_transformers()


def _join(rank: int, count: int, gpus: int, prepare: Callable[[int], None], store: str) -> None:
    loopback = socket.if_indextoname(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    prepare(rank)
    if gpus:
        torch.cuda.set_device(rank % gpus)
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, count), rank=rank, world_size=count)


def _serve(rank: int, join: Callable[[], None], pipe: Connection) -> None:
    end_with_parent(multiprocessing.parent_process().is_alive)  # type: ignore[union-attr]
    faulthandler.enable(2)  # a crash prints where it happened
    try:
        join()
        while (work := pipe.recv()) is not None:
            for result in work():
                pipe.send(result)
            pipe.send(_Done())
    except (Exception, KeyboardInterrupt) as error:
        failure = RanksFailed(str(error))
        failure.rank, failure.traceback = rank, traceback.format_exc()
        # A class from inside a function cannot be pickled.
        failure.kind = next(kind for kind in type(error).__mro__ if "<locals>" not in kind.__qualname__)
        with suppress(EOFError, OSError, KeyboardInterrupt):
            pipe.send(_Done(failure))
            pipe.recv()
        os._exit(1)
    dist.destroy_process_group()
