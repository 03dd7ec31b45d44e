"""Stopping a run between two steps when the cluster, or the user, wants its machines back."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist

from ringspan.comm.failures import rank_and_world
from ringspan.comm.timeouts import explaining_silence, host_group

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT
_FAILED = "ringspan/a rank has failed"  # a key in the job's store


class Preemption:
    """Inside a `with` block, a signal to stop is only recorded, and the loop checks for it once a step.

        with Preemption() as preemption:
            for step in ...:
                ...
                if preemption.requested():
                    checkpoints.save(step)
                    break

    The signals are SIGTERM, Slurm's usual warnings SIGUSR1 and SIGUSR2, and Ctrl-C. It is enough that one rank gets
    one. A second Ctrl-C raises `KeyboardInterrupt` at once. The earlier handlers return at the end of the block.

    Raises:
        ValueError: The block is not on the main thread, which alone can catch signals.
    """

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}
        self._received: set[int] = set()
        self._process: int | None = None  # the one that has entered the block
        self._has_joined = False

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("Only the main thread can catch signals. Enter `Preemption` there.")
        self._process, self._has_joined = os.getpid(), False
        self._join_the_job()
        self._earlier = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            _note_failure(True)
        self._restore()

    def requested(self) -> bool:
        """Ask whether the run should stop. Every rank must call it, at the same place in the loop.

        The hosts exchange one number, so it does not wait for the device.

        Returns:
            Whether any rank has had a signal so far. It is the same on every rank.

        Raises:
            ValueError: The `with` block has not begun, so no signal is caught.
            RingError: A rank did not answer within the timeout.
        """
        if self._process is None:
            raise ValueError("No signal is being caught. Ask inside `with Preemption() as preemption:`.")
        if not dist.is_initialized():
            return bool(self._received)
        self._join_the_job()  # the block may have begun before torch.distributed
        votes = torch.tensor(len(self._received), device="cpu")
        with explaining_silence("another rank", "to agree on whether to stop"):
            dist.all_reduce(votes, dist.ReduceOp.SUM, host_group())
        return bool(votes)

    def _join_the_job(self) -> None:
        """Clear an earlier failure from the store, which a launcher keeps when it restarts the job."""
        if dist.is_initialized() and not self._has_joined:
            _note_failure(False)
            self._has_joined = True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked helper, which its parent must still be able to end
            if number == signal.SIGTERM:
                self._restore()
                signal.raise_signal(number)
            return
        # torchrun passes a second Ctrl-C on as SIGTERM. Other signals may well come twice, from Slurm and torchrun.
        if signal.SIGINT in self._received and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        if number == signal.SIGTERM and self._has_joined and _a_rank_has_failed():  # so no step will end any more
            raise SystemExit("ringspan: another rank has failed, so this one stops too.")
        if number == signal.SIGINT and rank_and_world()[0] == 0:  # not `print`, which the signal may have interrupted
            os.write(2, b"ringspan: stopping after this step. Press Ctrl-C again to stop at once.\n")
        self._received.add(number)

    def _restore(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was not set from Python


def _note_failure(failed: bool) -> None:
    if dist.is_initialized():
        with suppress(dist.DistError):  # the store may have gone with the rank or launcher that held it
            _store().set(_FAILED, "yes" if failed else "no")


def _a_rank_has_failed() -> bool:
    with suppress(dist.DistError):
        return dist.is_initialized() and _store().check([_FAILED]) and _store().get(_FAILED) == b"yes"
    return False


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
