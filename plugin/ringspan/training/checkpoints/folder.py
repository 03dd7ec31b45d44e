"""A folder of checkpoints as all ranks see it together, with the one that may be on its way into it."""

import time
import uuid
from itertools import count
from pathlib import Path

import torch.distributed as dist

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.files import storage
from ringspan.training.checkpoints.drafts import STEP_NAME, DiskDraft, kind_of_draft
from ringspan.training.checkpoints.writer import Files, Write, could_not_save

_in_flight: dict[Path, Write] = {}  # by folder, because a program may open one folder several times


class CheckpointError(OSError):
    """A checkpoint could not be written, is damaged, or does not fit the run. It is raised on every rank."""


class Folder:
    """A folder of checkpoints. Every rank makes every call. A `group` spans all ranks, and sets the timeout."""

    def __init__(self, root: Path) -> None:
        self._root, self._leads = root.absolute(), rank_and_world()[0] == 0

    def path(self, step: int) -> Path:
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}.")
        return self._root / f"step-{step:08}"

    def steps(self, group: dist.ProcessGroup | None) -> list[int]:
        self.wait(group)
        with fail_on_all_ranks(CheckpointError, group=group):
            names = kind_of_draft(self._root).finished_in(self._root) if self._leads else []
        return sorted(int(step[1]) for name in gather_objects(names, group)[0] if (step := STEP_NAME.fullmatch(name)))

    def start_writing(self, step: int, files: Files, outdated: list[int]) -> None:
        """Start to write this rank's `files`. The `outdated` steps are deleted once this checkpoint is complete."""
        path = self.path(step)
        draft = kind_of_draft(path)(path, step, attempt=gather_objects(uuid.uuid4().hex[:8])[0])
        if isinstance(draft, DiskDraft):
            with fail_on_all_ranks(CheckpointError, could_not_save(path)):  # patiently: a leftover may be large
                if self._leads:
                    draft.make_folder()
            with fail_on_all_ranks(CheckpointError, could_not_save(path)):
                if not draft.folder.is_dir():
                    raise ValueError("The folder must be on a file system that all machines share, or be a URL.")
        _in_flight[self._root] = Write(draft, files, [self.path(old) for old in outdated])

    def set_aside(self, step: int) -> Path:
        """Give a checkpoint a name under which it is neither loaded nor removed, and return that."""
        path, target = self.path(step), None
        with fail_on_all_ranks(CheckpointError, f"Could not set {path} aside. "):
            if self._leads:
                names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
                storage.move(path, target := next(name for name in names if not storage.exists(name)))
        return path.with_name(gather_objects(target and target.name)[0])  # type: ignore[arg-type]

    def finish_alone(self) -> None:
        """Let a save that is in flight end, with no collective, as after an error."""
        if write := _in_flight.pop(self._root, None):
            write.finish_alone()

    def wait(self, group: dist.ProcessGroup | None) -> None:
        """Wait for the save in flight. The ranks poll together, so a slow disk does not look like a stalled rank."""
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
