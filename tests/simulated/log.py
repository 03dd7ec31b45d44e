"""What the device reports: launches, waits of the host, and races."""

import ctypes
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_LAUNCH, _WAIT, _RACE = range(3)  # `Kind` in native/order.h
_HERE = str(Path(__file__).parent)


@dataclass(frozen=True)
class Wait:
    """The host stood still for the device. Both counts are of the log's launches."""

    what: str
    place: str
    launched: int  # so far
    awaited: int  # it waited for no later one. This is less than `launched` only for an earlier event.

    def __str__(self):
        return f"{self.what} at {self.place}"


@dataclass
class Log:
    first_launch: int
    launches: list[str] = field(default_factory=list)  # the kernels' names; views and allocations launch nothing
    waits: list[Wait] = field(default_factory=list)


_launch_count = 0
_logs = []
_races = []


@contextmanager
def watch():
    """A `Log` of what all threads do inside."""
    _logs.append(log := Log(_launch_count))
    try:
        yield log
    finally:
        _logs.pop()


def take_races(most=5):
    """The first few since the last call. One missing wait may race with every later kernel."""
    races = list(dict.fromkeys(_races))[:most]
    _races.clear()
    return races


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_int64)
def listener(kind, what, awaited):
    global _launch_count
    if kind == _LAUNCH:
        _launch_count += 1
        for log in _logs:
            log.launches.append(what.decode())
    elif kind == _WAIT:
        for log in _logs:
            log.waits.append(Wait(what.decode(), _place(), len(log.launches), awaited - log.first_launch))
    elif kind == _RACE:
        _races.append(f"{what.decode()}, at {_place()}")


def _place():
    """The innermost line of Python, and if that is a library's, the line of ringspan that called it."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    places = [f"{_shortened(file)}:{line}" for file, line in frames if not file.startswith(_HERE)]
    ours = [place for place in places if place.startswith("ringspan")]
    return " from ".join(dict.fromkeys(places[:1] + ours[:1])) or "autograd's engine"


def _shortened(file):
    for folder in "/site-packages/", "/plugin/", "/patches/":
        file = file.rpartition(folder)[2]
    return file
