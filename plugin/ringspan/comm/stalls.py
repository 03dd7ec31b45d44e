"""Naming the rank that the others wait for, before the timeout ends the job.

A stall spreads: a rank waits for its neighbour, which waits in FSDP for a third, which is stuck in its data loader.
On NCCL, nobody even gets an exception, because the watchdog aborts the process. So a thread on each rank watches
how many operations that rank has posted. While the count moves, it does nothing else.

    no new operation for   35% of the timeout    it leaves a report in the job's store
                           70%                   it reads all reports, and prints who is behind

torch counts the collectives of every group, so this covers FSDP, DDP, ZeRO and the user's own as well.
"""

import atexit
import json
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

_REPORT_AFTER, _JUDGE_AFTER = 0.35, 0.7  # of the timeout
_FRAMES = 3  # of the stalled rank's stack, in the others' message


@dataclass
class _ThisRank:
    is_waiting: bool = False  # in a wait that ringspan knows of
    posted: Counter[str] = field(default_factory=Counter)  # by channel
    verdict: str = ""  # on the present stall, if there is one


here = _ThisRank()


def count_messages(messages: Iterable[dist.P2POp]) -> None:
    """Count messages before they are posted. Both ends count each direction between two ranks."""
    rank = dist.get_rank()
    for message in messages:
        ends = (rank, message.peer) if message.op is dist.isend else (message.peer, rank)
        here.posted["{} {} {}".format(message.group.group_name, *ends)] += 1


def count_collective(group: dist.ProcessGroup) -> None:
    """Count a collective on a group that also carries messages, which torch's own count would include."""
    here.posted[group.group_name] += 1


@dataclass(frozen=True)
class RankProgress:
    """How far a rank has come."""

    is_waiting: bool
    messages: dict[str, int]  # by channel: "group source target"
    collectives: dict[str, tuple[int, int]]  # by group: as ringspan counts them, and as torch does
    place: str  # in its code


def late_ranks(reports: Mapping[int, RankProgress]) -> list[int]:
    """The ranks that have not posted an operation that another rank has, and wait for nobody themselves."""
    waits = _who_waits_for_whom(reports)
    free = {rank for rank, report in reports.items() if not report.is_waiting} - {waiter for waiter, _ in waits}
    return sorted(free & {late for _, late in waits})


def _who_waits_for_whom(reports: Mapping[int, RankProgress]) -> set[tuple[int, int]]:
    waits, with_messages = set(), set()
    for rank, report in reports.items():
        for channel, count in report.messages.items():
            group, source, target = channel.split()
            with_messages.add(group)
            peer = int(target) if int(source) == rank else int(source)
            if peer in reports and reports[peer].messages.get(channel, 0) < count:
                waits.add((rank, peer))
    groups: dict[str, dict[int, int]] = {}
    for rank, report in reports.items():
        for name, (ours, torchs) in report.collectives.items():
            groups.setdefault(name, {})[rank] = ours if name.split()[0] in with_messages else torchs
    for counts in groups.values():
        if min(counts.values()) < max(counts.values()):
            waits |= {(rank, peer) for rank in counts for peer in counts if counts[peer] < counts[rank]}
    return waits


def verdict(reports: Mapping[int, RankProgress], world: int) -> str:
    """A message that names the ranks which stall the job. It is empty if all ranks are merely idle."""
    late, silent = late_ranks(reports), sorted(set(range(world)) - set(reports))
    if not late and silent:
        return f"{_listed(silent)} did not arrive, and sent no word: the process has ended, or is frozen."
    if not late and any(report.is_waiting for report in reports.values()):  # for an operation that nobody counts
        late = sorted(rank for rank, report in reports.items() if not report.is_waiting)
    return f"{_listed(late)} did not arrive. Rank {late[0]} is in {reports[late[0]].place}." if late else ""


def _listed(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def watch(timeout: Callable[[], float]) -> None:
    """Start the thread, which lasts as long as the default group. `timeout` gives the job's, in seconds."""
    if dist.get_world_size() > 1 and "fake" not in dist.get_backend_config():
        here.posted.clear()
        _Watcher(timeout).start()


class _Watcher(threading.Thread):
    def __init__(self, timeout: Callable[[], float]) -> None:
        super().__init__(name="ringspan stalls", daemon=True)
        self._job_timeout, self._world = timeout, weakref.ref(dist.group.WORLD)
        self._rank, self._size, self._trainer = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        self._key = f"ringspan/stalls/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store: Any = None
        self._ending = threading.Event()
        atexit.register(self._end)

    def run(self) -> None:
        while self._is_needed():
            try:
                self._follow_one_silence()
            except dist.DistError:  # the store has ended with the process that held it
                return
            except (RuntimeError, ValueError, KeyError):  # a group has ended while it was being read
                self._ending.wait(1)

    def _follow_one_silence(self) -> None:
        """Watch one period without a new operation, and report a stall if it lasts too long."""
        counts, since = _counts(), time.monotonic()

        def lasts(share: float) -> bool:
            while time.monotonic() - since < share * (timeout := self._timeout()):
                if self._ending.wait(min(1, timeout / 20)) or not self._is_needed() or _counts() != counts:
                    return False
            return True

        if not lasts(_REPORT_AFTER):
            return
        self._tell(RankProgress(*counts, self._place()))
        if lasts(_JUDGE_AFTER):
            self._judge(time.monotonic() - since)
            lasts(float("inf"))
        here.verdict = ""
        if self._is_needed():
            self._tell(None)

    def _judge(self, seconds: float) -> None:
        latest = dict(map(json.loads, self._store.get(self._key).splitlines()))
        here.verdict = verdict({rank: RankProgress(**report) for rank, report in latest.items() if report}, self._size)
        if here.verdict:
            sys.stderr.write(f"ringspan: rank {self._rank} has exchanged nothing for {seconds:.0f} s. {here.verdict}\n")
            sys.stderr.flush()

    def _tell(self, report: RankProgress | None) -> None:
        """Publish this rank's progress in the store. None withdraws the last report."""
        if self._store is None:  # a connection of its own, because a stalled rank may be blocked on torch's
            self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._store.append(self._key, json.dumps([self._rank, report and asdict(report)]) + "\n")

    def _place(self) -> str:
        """Where the training thread is. It omits the standard library's frames, in which all waits look alike."""
        places = [
            f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
            for frame, line in traceback.walk_stack(sys._current_frames()[self._trainer])
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
        ]
        return ", called from ".join(places[:_FRAMES])

    def _timeout(self) -> float:
        """The shorter of the job's timeout and the default group's, which the user may have set."""
        options = filter(None, (getattr(backend, "options", None) for backend in _backends(dist.group.WORLD)))
        return min([self._job_timeout(), *(each._timeout.total_seconds() for each in options)])

    def _is_needed(self) -> bool:
        return not self._ending.is_set() and dist.is_initialized() and self._world() is dist.group.WORLD

    def _end(self) -> None:
        """Stop the thread at exit. Inside torch during Python's shutdown, it would abort the process."""
        self._ending.set()
        self.join(1)


def _counts() -> tuple[bool, dict[str, int], dict[str, tuple[int, int]]]:
    """The first fields of this rank's `RankProgress`."""
    posted, collectives = dict(here.posted), {}
    for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, dist.ProcessGroup) and len(ranks) > 1:
            torchs = sum(backend._get_sequence_number_for_group() for backend in _backends(group))
            collectives[f"{group.group_name} {min(ranks)}"] = posted.get(group.group_name, 0), torchs
    return here.is_waiting, {channel: count for channel, count in posted.items() if " " in channel}, collectives


def _backends(group: Any) -> list[Any]:
    """The group's backends that count their collectives."""
    backends = map(group._get_backend, group._device_types) if group else ()
    return [backend for backend in backends if backend.name() in ("gloo", "nccl")]
