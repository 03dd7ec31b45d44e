"""Writing a checkpoint on a thread of each rank. The threads share nothing but the folder.

    rank 0    | small files | shard | receipt |
    rank 1    | shard                             | receipt | manifest | rename | remove the old |

A receipt lists a rank's files once they are on disk, and the rank that finds all receipts finishes the checkpoint.
No thread uses a process group. So none can get in the way of NCCL, wait for a dead rank, or lose its group when
the program ends.
"""

import hashlib
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ringspan.comm import timeouts
from ringspan.comm.failures import rank_and_world
from ringspan.training import atomic, manifest

_FAILED = "failed"  # a file that tells the other ranks not to expect this one's receipt
_LINGER = 60  # seconds that a rank which exits gives the others to finish


def could_not_save(path: Path) -> str:
    return f"Could not save {path}; earlier checkpoints are untouched. "


class Write:
    """This rank's part of one checkpoint, on its way into `atomic.partial(path)`.

    Attributes:
        is_done: Whether this rank has nothing more to do.
        failure: What went wrong on this rank, as a message for the user.
        published: Whether this rank was the one to finish the checkpoint.
        receipt: The size and checksum of each file that this rank has written.
    """

    def __init__(
        self, path: Path, step: int, files: Mapping[str, Iterable[bytes | memoryview]], outdated: Sequence[Path]
    ) -> None:
        self.path, self._draft, self._step = path, atomic.partial(path), step
        self._files, self._outdated = files, outdated
        (self._rank, self._world), self._timeout = rank_and_world(), timeouts.seconds()
        self.is_done = self.published = self._is_publishing = False
        self.failure: str | None = None
        self.receipt: dict[str, Any] = {}
        self._last_progress, self._collected = time.monotonic(), threading.Event()
        # A disk that hangs must not keep the process alive, so the writer is a daemon, and another thread guards it.
        self._thread = threading.Thread(target=self._run, name="ringspan checkpoint", daemon=True)
        self._thread.start()
        threading.Thread(target=self._hold_the_exit, name="ringspan checkpoint guard", daemon=False).start()

    def wait_a_little(self, waiting_since: float) -> None:
        """A disk may be as slow as it likes. Give up only once it has taken nothing for the whole timeout."""
        self._thread.join(0.2)
        # Syncing a folder of many files, or removing one, gives no sign of progress.
        patience = max(self._timeout, timeouts.PATIENCE) if self._is_publishing else self._timeout
        if not self.is_done and time.monotonic() - max(self._last_progress, waiting_since) > patience:
            self._fail(f"The disk has not answered for {patience} seconds. If it is only slow, raise `timeout`.")
            self.is_done = True

    def publish_late(self, files: dict[str, Any]) -> None:
        """For when all ranks are done, but none has seen all receipts. `files` are those of all ranks."""
        try:
            self._publish(files)
        except OSError as error:
            raise OSError(self._explain(error)) from error

    def discard(self) -> None:
        """Give a full disk its space back. On a thread, because the disk may be what hangs."""
        remover = threading.Thread(target=shutil.rmtree, args=(self._draft, True), daemon=True)
        remover.start()
        remover.join(self._timeout / 4)

    def collected(self) -> None:
        """The program has been told the outcome, so its exit need not wait."""
        self._collected.set()

    def _run(self) -> None:
        try:
            for name, chunks in self._files.items():
                self.receipt[name] = self._write(self._draft / name, chunks)
            unfinished = atomic.partial(self._receipt_of(self._rank))
            unfinished.write_text(json.dumps(self.receipt))
            unfinished.rename(self._receipt_of(self._rank))
            if self._is_last():
                receipts = (json.loads(self._receipt_of(rank).read_bytes()) for rank in range(self._world))
                self._publish({name: entry for receipt in receipts for name, entry in receipt.items()})
        except Exception as error:
            self._fail(error)
            if not self._collected.is_set():  # else the draft may be that of another attempt by now
                with suppress(OSError):
                    (self._draft / _FAILED).touch()
        finally:
            self._files, self.is_done = {}, True

    def _write(self, path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
        checksum = hashlib.sha256()
        with path.open("xb") as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
                file.flush()
                os.fsync(file.fileno())  # chunk by chunk, so that a slow disk can be told from one that hangs
                self._last_progress = time.monotonic()
                if self.failure:
                    raise TimeoutError  # the program has given up on this write
            return {"sha256": checksum.hexdigest(), "bytes": file.tell()}

    def _is_last(self) -> bool:
        """Several ranks may find all receipts. Only one of them can create the manifest."""
        try:
            if not set(self._draft.iterdir()) >= set(map(self._receipt_of, range(self._world))):
                return False
            (self._draft / manifest.NAME).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def _publish(self, files: dict[str, Any]) -> None:
        """List all ranks' files, move the checkpoint into place, and only then remove the old ones."""
        manifest.write(self._draft, self._step, files)
        for rank in range(self._world):
            self._receipt_of(rank).unlink(missing_ok=True)
        self._last_progress, self._is_publishing = time.monotonic(), True
        atomic.publish(self.path)
        self.published = True
        for old in self._outdated:
            atomic.remove(old)

    def _explain(self, cause: object) -> str:
        if self.published:
            return f"Saved {self.path}, but could not remove an older checkpoint. {cause}"
        return f"{could_not_save(self.path)}Rank {self._rank}: {cause}"

    def _receipt_of(self, rank: int) -> Path:
        return self._draft / f"receipt-{rank}.json"

    def _fail(self, cause: object) -> None:
        self.failure = self.failure or self._explain(cause)

    def _hold_the_exit(self) -> None:
        """Python waits for this thread when the program ends, whether by a return or by an exception."""
        while threading.main_thread().is_alive():
            if self._collected.wait(0.1):
                return
        exit_began = time.monotonic()
        while not (self.is_done or self._collected.is_set()):
            self.wait_a_little(exit_began)
        if self._collected.is_set():
            return
        if self.failure:
            print(f"ringspan: {self.failure}", file=sys.stderr, flush=True)
            return
        # When one rank exits with an error, its launcher ends the others, which may still be writing.
        deadline = time.monotonic() + min(self._timeout, _LINGER)
        while self._draft.exists() and not (self._draft / _FAILED).exists():
            if time.monotonic() > deadline:
                print(f"ringspan: {self.path} is unfinished, as another rank has not done its part.", file=sys.stderr)
                return
            time.sleep(0.1)
