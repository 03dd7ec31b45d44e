"""Where a rank's time goes: named ranges for the profiler, and clocks that tell working from waiting.

On a GPU, the host only queues work, and a wait for a transfer holds up the stream. So each change of activity puts
an event on the stream, and the time between two events is read later, once the device has passed both:

    host      work |wait| work |wait| work      read
    device           work |   wait   | work |wait|  work ...
                          e          e      e    e
"""

import time
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from ringspan.comm import stalls

Activity = Literal["working", "waiting", "paused"]
_MOST_UNREAD = 256  # events


def named(name: str) -> AbstractContextManager[object]:
    """A range in the profiler's trace, which costs nothing while no profiler runs."""
    if torch.compiler.is_compiling() or not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"ringspan::{name}")


def waiting(purpose: str) -> AbstractContextManager[None]:
    """Around a wait for other ranks. `purpose` follows the word "wait" in the trace."""
    return nullcontext() if torch.compiler.is_compiling() else _Span(f"wait {purpose}", is_wait=True)


def working(name: str, throughout: bool = False) -> AbstractContextManager[None]:
    """Time a block as work. `throughout` includes its waits, where they are too many and too short to time."""
    return _Span(name, is_wait=False, hides_waits=throughout)


class _Span:
    """A timed block of work or of waiting. The innermost open span decides which the rank is doing."""

    def __init__(self, name: str, is_wait: bool, hides_waits: bool = False) -> None:
        self.is_wait, self.hides_waits, self._range = is_wait, hides_waits, named(name)

    def __enter__(self) -> None:
        _open_spans.append(self)
        _follow_the_spans()
        self._range.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._range.__exit__(None, None, None)
        _open_spans.remove(self)  # the threads of a ring in one process do not close theirs in order
        _follow_the_spans()
        if isinstance(error, RuntimeError) and (verdict := stalls.here.verdict) and verdict not in str(error):
            error.__notes__ = list(dict.fromkeys([*getattr(error, "__notes__", ()), verdict]))


_open_spans: list[_Span] = []


def _follow_the_spans() -> None:
    stalls.here.is_waiting = bool(_open_spans) and _open_spans[-1].is_wait
    for timeline in _timelines:
        timeline.follow()


class _Mark(NamedTuple):
    activity: Activity  # from here on
    host_time: float
    event: torch.cuda.Event | None


class Timeline:
    """Adds up the seconds of each activity, for as long as someone holds it."""

    def __init__(self) -> None:
        self.is_paused = False
        self.restart()
        _timelines.add(self)

    def restart(self) -> None:
        """Forget the time so far. A pause goes on."""
        self._seconds: dict[Activity, float] = {"working": 0.0, "waiting": 0.0, "paused": 0.0}
        self._marks: deque[_Mark] = deque()
        self.mark()

    def follow(self) -> None:
        """Note the present activity, if it is a new one."""
        if not self._marks or self._activity() != self._marks[-1].activity:
            self.mark()

    def mark(self) -> None:
        """Note the present activity."""
        event = None
        if job_device().type == "cuda":
            if torch.cuda.is_current_stream_capturing():  # an event in a CUDA graph has no time
                return
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self._marks.append(_Mark(self._activity(), time.perf_counter(), event))
        if len(self._marks) > _MOST_UNREAD:
            self._add_finished()

    def take(self) -> dict[Activity, float]:
        """The seconds since the last call, up to the last mark that the device has passed. It does not wait."""
        self._add_finished()
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _activity(self) -> Activity:
        if self.is_paused:
            return "paused"
        return "waiting" if stalls.here.is_waiting and not any(span.hides_waits for span in _open_spans) else "working"

    def _add_finished(self) -> None:
        while len(self._marks) > 1:
            start, stop = self._marks[0], self._marks[1]
            if start.event is None or stop.event is None:
                self._seconds[start.activity] += stop.host_time - start.host_time
            elif start.event.query() and stop.event.query():
                self._seconds[start.activity] += start.event.elapsed_time(stop.event) / 1000
            else:
                return
            self._marks.popleft()


_timelines: weakref.WeakSet[Timeline] = weakref.WeakSet()


def job_device() -> torch.device:
    """The device that the ranks train on."""
    if torch.cuda.is_initialized() and dist.is_initialized() and "nccl" in dist.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
