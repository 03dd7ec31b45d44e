"""A folder of checkpoints as all ranks see it together, with the one that may be on its way into it."""

import re
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch.distributed as dist

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training import atomic
from ringspan.training.writer import Write, could_not_save

_in_flight: dict[Path, Write] = {}  # by folder, because a program may open one folder several times


class CheckpointError(OSError):
    """A checkpoint could not be written, is damaged, or does not fit the run. It is raised on every rank."""


class Folder:
    """Every rank makes every call. A `group` spans all ranks, and says how long they wait for a late one."""

    def __init__(self, root: Path) -> None:
        self._root, self._leads = root.absolute(), rank_and_world()[0] == 0

    def path(self, step: int) -> Path:
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}.")
        return self._root / f"step-{step:08}"

    def steps(self, group: dist.ProcessGroup | None) -> list[int]:
        self.wait(group)
        with fail_on_all_ranks(CheckpointError, group=group):
            names = [path.name for path in self._root.iterdir()] if self._leads and self._root.exists() else []
        return sorted(int(name[5:]) for name in gather_objects(names, group)[0] if re.fullmatch(r"step-\d{8,}", name))

    def start_writing(self, step: int, files: Mapping[str, Iterable[bytes | memoryview]], outdated: list[int]) -> None:
        """`files` are this rank's. The checkpoints of the `outdated` steps go once this one is whole."""
        path = self.path(step)
        with fail_on_all_ranks(CheckpointError, could_not_save(path)):  # patiently: a leftover may be large
            if self._leads:
                for leftover in self._root.glob(f"step-*{atomic.PARTIAL}"):
                    shutil.rmtree(leftover)
                atomic.partial(path).mkdir(parents=True)
        with fail_on_all_ranks(CheckpointError, could_not_save(path)):
            if not atomic.partial(path).is_dir():
                raise ValueError("The folder must be on a file system that all machines share.")
        _in_flight[self._root] = Write(path, step, files, [self.path(old) for old in outdated])

    def wait(self, group: dist.ProcessGroup | None) -> None:
        """The ranks meet again and again while they write, so a slow disk does not look like a stalled rank."""
        write, began = _in_flight.get(self._root), time.monotonic()
        if not all(gather_objects(write is not None, group)) or write is None:
            return
        while not all(gather_objects(write.is_done, group)):
            write.wait_a_little(began)
        outcomes = gather_objects((write.failure, write.published, write.receipt), group)
        failures, published, receipts = zip(*outcomes, strict=True)
        _in_flight.pop(self._root).collected()
        if any(failures):
            if self._leads:
                write.discard()
            gather_objects(None, group)  # so that no rank's exit cuts the clearing up short
            raise CheckpointError(next(filter(None, failures)))
        if not any(published):  # a network file system may show one machine another's receipt too late
            with fail_on_all_ranks(CheckpointError):
                if self._leads:
                    write.publish_late({name: entry for receipt in receipts for name, entry in receipt.items()})
