"""Writing a checkpoint on a thread of each rank. The threads share nothing but the folder.

    rank 0    | small files | shard | receipt |
    rank 1    | shard                             | receipt | publish | remove the old |

No thread uses a process group. So none can get in the way of NCCL, wait for a dead rank, or lose its group when
the program ends.
"""

import hashlib
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ringspan.comm import timeouts
from ringspan.comm.failures import rank_and_world
from ringspan.files import storage
from ringspan.training.checkpoints.drafts import Draft

Files = Mapping[str, Sequence[bytes | memoryview]]  # each one's chunks, by name

_LINGER = 60  # seconds that a rank which exits gives the others to finish


def could_not_save(path: Path) -> str:
    return f"Could not save {path}; earlier checkpoints are untouched. "


class Write:
    """This rank's part of one checkpoint, on its way into the draft.

    Attributes:
        is_done: Whether this rank has nothing more to do.
        failure: What went wrong on this rank, as a message for the user.
        published: Whether this rank was the one to finish the checkpoint.
        receipt: The size and checksum of each file that this rank has written.
    """

    def __init__(self, draft: Draft, files: Files, outdated: Sequence[Path]) -> None:
        self.path, self._draft, self._files, self._outdated = draft.path, draft, files, outdated
        (self._rank, _), self._timeout = rank_and_world(), timeouts.seconds()
        self.is_done = self.published = self._is_publishing = False
        self.failure: str | None = None
        self.receipt: dict[str, Any] = {}
        self._last_progress, self._collected = time.monotonic(), threading.Event()
        # A disk that hangs must not keep the process alive, so the writer is a daemon, and another thread guards it.
        self._thread = threading.Thread(target=self._run, name="ringspan checkpoint", daemon=True)
        self._thread.start()
        threading.Thread(target=self._hold_the_exit, name="ringspan checkpoint guard", daemon=False).start()

    def wait_a_little(self, waiting_since: float) -> None:
        """Wait briefly for the write. It fails only once the disk has taken nothing for the full timeout."""
        self._thread.join(0.2)
        # Syncing a folder of many files, or removing one, gives no sign of progress.
        patience = max(self._timeout, timeouts.PATIENCE) if self._is_publishing else self._timeout
        if not self.is_done and time.monotonic() - max(self._last_progress, waiting_since) > patience:
            place = "storage" if storage.is_remote(self.path) else "disk"
            self._fail(f"The {place} has not answered for {patience} seconds. If it is only slow, raise `timeout`.")
            self.is_done = True

    def publish_late(self, files: dict[str, Any]) -> None:
        """Publish the `files` of all ranks, for when all are done but none has seen every receipt."""
        try:
            self._publish(files)
        except OSError as error:
            raise OSError(self._explain(error)) from error

    def discard(self) -> None:
        """Delete the draft on a thread, because the disk may be what hangs."""
        remover = threading.Thread(target=self._draft.discard, daemon=True)
        remover.start()
        remover.join(self._timeout / 4)

    def collected(self) -> None:
        """Note that the caller has the save's outcome, so the process need not wait for it at exit."""
        self._collected.set()

    def finish_alone(self) -> None:
        """Finish the save without a collective, on a rank that is about to exit. A failure is printed."""
        began = time.monotonic()
        while not (self.is_done or self._collected.is_set()):
            self.wait_a_little(began)
        if not self._collected.is_set() and (failure := self.failure or self._linger()):
            print(f"ringspan: {failure}", file=sys.stderr, flush=True)
        self.collected()

    def _run(self) -> None:
        try:
            for name, chunks in self._files.items():
                self.receipt[name] = storage.retried(self.path, partial(self._write, name, chunks))
            self._draft.leave_receipt(self.receipt)
            if files := self._draft.files_if_last():
                self._publish(files)
        except Exception as error:
            self._fail(error)
            if not self._collected.is_set():  # else the draft may be that of another attempt by now
                self._draft.note_failure()
        finally:
            self._files, self.is_done = {}, True

    def _write(self, name: str, chunks: Sequence[bytes | memoryview]) -> dict[str, Any]:
        checksum = hashlib.sha256()
        with self._draft.creating(name) as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
                self._draft.sync(file)  # chunk by chunk, so that a slow disk can be told from one that hangs
                self._last_progress = time.monotonic()
                if self.failure:
                    raise InterruptedError  # the program has given up on this write
            return {"sha256": checksum.hexdigest(), "bytes": file.tell()}

    def _publish(self, files: dict[str, Any]) -> None:
        """Publish the checkpoint, and only then delete the outdated ones."""
        self._last_progress, self._is_publishing = time.monotonic(), True
        self._draft.publish(files)
        self.published = True
        for old in self._outdated:
            self._draft.remove(old)

    def _explain(self, cause: object) -> str:
        if self.published:
            return f"Saved {self.path}, but could not remove an older checkpoint. {cause}"
        return f"{could_not_save(self.path)}Rank {self._rank}: {cause}"

    def _fail(self, cause: object) -> None:
        self.failure = self.failure or self._explain(cause)

    def _hold_the_exit(self) -> None:
        """Keep the process alive until the save is done. Python joins this thread at exit, also after an error."""
        while threading.main_thread().is_alive():
            if self._collected.wait(0.1):
                return
        self.finish_alone()

    def _linger(self) -> str | None:
        """Wait for the other ranks' writes: once one rank exits with an error, its launcher ends the others."""
        deadline = time.monotonic() + min(self._timeout, _LINGER)
        with suppress(OSError):
            while self._draft.is_pending():
                if time.monotonic() > deadline:
                    return f"{self.path} is unfinished, as another rank has not done its part."
                time.sleep(0.1)
        return None
