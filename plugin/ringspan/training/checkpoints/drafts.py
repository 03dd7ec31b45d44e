"""A checkpoint that is not whole yet, on a disk or in a bucket.

    disk      step-N.partial/    shards, receipts, manifest    then renamed to step-N/
    bucket    step-N/            shards, receipts              then the manifest, without which it does not count

A receipt lists a rank's files once they are stored. A rank that finds all receipts finishes the checkpoint.
"""

import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ringspan.comm.failures import rank_and_world
from ringspan.files import atomic, manifest, storage

STEP_NAME = re.compile(r"step-(\d{8,})")
_FAILED = "failed"  # a file that tells the other ranks not to expect this one's receipt


class Draft(ABC):
    """A checkpoint that is being written. Each rank has an object for it. `attempt` tells it from a killed job's."""

    def __init__(self, path: Path, step: int, attempt: str) -> None:
        self.path, self._step, self._attempt = path, step, attempt
        self._rank, self._world = rank_and_world()

    @property
    @abstractmethod
    def folder(self) -> Path:
        """Where the files are written."""

    @staticmethod
    @abstractmethod
    def finished_in(root: Path) -> list[str]:
        """The names in a folder of checkpoints, without those of drafts."""

    @abstractmethod
    def creating(self, name: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def sync(self, file: IO[bytes]) -> None: ...

    @abstractmethod
    def publish(self, files: dict[str, Any]) -> None:
        """List all ranks' `files` in the manifest, and make the checkpoint count."""

    @abstractmethod
    def remove(self, older: Path) -> None:
        """Delete an older checkpoint. It is unpublished first, so that a remnant is never taken for a checkpoint."""

    @abstractmethod
    def discard(self) -> None:
        """Delete the draft, after a failure on any rank."""

    @abstractmethod
    def is_pending(self) -> bool:
        """Whether other ranks may still finish it."""

    @abstractmethod
    def note_failure(self) -> None:
        """Mark the draft as failed, so that other ranks do not wait for this one at their exit."""

    @abstractmethod
    def _take_the_turn(self) -> None:
        """Claim the right to publish. It raises FileExistsError if another rank with all receipts was first."""

    def leave_receipt(self, files: dict[str, Any]) -> None:
        atomic.write(self._receipt_of(self._rank), json.dumps(files).encode())

    def files_if_last(self) -> dict[str, Any] | None:
        """Return the files of all ranks if this rank is the one to publish them, or else None."""
        receipts = list(map(self._receipt_of, range(self._world)))
        with suppress(FileNotFoundError, FileExistsError):  # another rank has been quicker
            if storage.files_under(self.folder).keys() >= {each.name for each in receipts}:
                self._take_the_turn()
                return {name: entry for each in receipts for name, entry in json.loads(storage.read(each)).items()}
        return None

    def _receipt_of(self, rank: int) -> Path:
        return self.folder / f"receipt-{rank}-{self._attempt}.json"


class DiskDraft(Draft):
    @property
    def folder(self) -> Path:
        return atomic.partial(self.path)

    @staticmethod
    def finished_in(root: Path) -> list[str]:
        return [path.name for path in root.iterdir()] if root.exists() else []

    def make_folder(self) -> None:
        """Make the draft's folder, on one rank and before any writes."""
        for leftover in self.path.parent.glob(f"step-*{atomic.PARTIAL}"):
            shutil.rmtree(leftover)
        self.folder.mkdir(parents=True)

    def creating(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return (self.folder / name).open("xb")

    def sync(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())

    def leave_receipt(self, files: dict[str, Any]) -> None:
        """The rename comes last. From then on, another rank may publish the draft, and so move its folder."""
        unfinished = atomic.partial(receipt := self._receipt_of(self._rank))
        unfinished.write_text(json.dumps(files))
        unfinished.replace(receipt)

    def publish(self, files: dict[str, Any]) -> None:
        manifest.write(self.folder, self._step, files)
        for rank in range(self._world):
            self._receipt_of(rank).unlink(missing_ok=True)
        atomic.publish(self.path)

    def remove(self, older: Path) -> None:
        atomic.remove(older)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # gives a full disk its space back

    def is_pending(self) -> bool:
        return self.folder.exists() and not (self.folder / _FAILED).exists()

    def note_failure(self) -> None:
        with suppress(OSError):
            (self.folder / _FAILED).touch()

    def _take_the_turn(self) -> None:
        (self.folder / manifest.NAME).touch(exist_ok=False)


class BucketDraft(Draft):
    @property
    def folder(self) -> Path:
        return self.path

    @staticmethod
    def finished_in(root: Path) -> list[str]:
        return [name.removesuffix(f"/{manifest.NAME}") for name in storage.files_under(root)]

    @contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        file: Any = (self.folder / name).open("wb", block_size=storage.CHUNK)  # type: ignore[call-overload]
        try:
            yield file
            file.close()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # or Python's collector would finish the upload of a part
            raise

    def sync(self, file: IO[bytes]) -> None:
        pass

    def publish(self, files: dict[str, Any]) -> None:
        root = self.path.parent
        present = storage.files_under(root)
        wanted = {f"{self.path.name}/{name}" for name in (*files, manifest.NAME)}
        leftovers = [name for name in present.keys() - wanted if self._is_left_over(name, present)]
        for name in leftovers:  # a killed job's, whose shards would pass for this checkpoint's
            storage.delete(root / name)
        manifest.write(self.folder, self._step, files)

    def _is_left_over(self, name: str, present: dict[str, int]) -> bool:
        folder = name.partition("/")[0]
        return bool(STEP_NAME.fullmatch(folder)) and f"{folder}/{manifest.NAME}" not in present

    def remove(self, older: Path) -> None:
        storage.delete(older / manifest.NAME)
        storage.delete(older)

    def discard(self) -> None:
        """Leave the draft to the next save: another rank may have published it, and removed the older ones."""

    def is_pending(self) -> bool:
        return not storage.exists(self.folder / manifest.NAME)

    def note_failure(self) -> None:
        """Do nothing: the bucket has failed, so a marker could not be written to it."""

    def _take_the_turn(self) -> None:
        """Do nothing: not every storage creates files exclusively. Two ranks may publish, and write the same."""


def kind_of_draft(root: Path) -> type[DiskDraft | BucketDraft]:
    return BucketDraft if storage.is_remote(root) else DiskDraft
