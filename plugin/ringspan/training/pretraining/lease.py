"""One job owns an output at a time. It leaves a claim there, and renews it for as long as it lives.

    wait until no claim is alive  ->  write one's own  ->  look again: alone?  -- yes -->  the owner
              ^--------------------------- withdraw it  <--------- no

That takes no lock and no exclusive creation, so it works alike on a network file system and in a bucket.
"""

import json
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ringspan.files import atomic, storage
from ringspan.training.pretraining.console import say

EXPIRY, RENEWAL = 60.0, 3.0  # seconds


class OutputInUse(OSError):
    """Another job owns the output."""


class Lease:
    """A job's claim on its output folder, held by one of its processes."""

    def __init__(self, output: Path) -> None:
        self._output, self._folder = output, output / "lease"
        self._claim = self._folder / f"{uuid.uuid4().hex}.json"
        self._renewed, self._is_lost = 0.0, False  # on the monotonic clock
        self._released, self._writing = threading.Event(), threading.Lock()

    def acquire(self) -> None:
        """Take the lease. Raises OutputInUse as soon as another job shows that it lives."""
        storage.make_folder(self._folder)
        while True:
            for other in self._other_claims():
                self._outwait(other)
            self._write()
            if not self._other_claims():
                break
            storage.delete(self._claim)  # two jobs have started at the same moment
            time.sleep(random.SystemRandom().uniform(0, 1))  # the ranks' seeds are alike, and so may the jobs' be
        threading.Thread(target=self._keep_renewing, name="ringspan lease", daemon=True).start()

    def require(self) -> None:
        """Raise OutputInUse if the lease is lost. It asks the storage only if the lease may have expired."""
        if time.monotonic() - self._renewed > EXPIRY / 2:
            self._renew()
        if self._is_lost:
            raise OutputInUse(
                f"This job no longer owns {self._output}, so it writes nothing more there. Another job has taken "
                f"over after this one was silent for {EXPIRY:g} s, or {self._folder} was removed."
            )

    def release(self) -> None:
        """Give up the lease. If that fails, it expires."""
        if not self._released.is_set():
            self._released.set()
            if self._writing.acquire(timeout=RENEWAL):
                with suppress(OSError), storage.impatience():
                    storage.delete(self._claim)
                self._writing.release()

    def _keep_renewing(self) -> None:
        while not (self._released.wait(RENEWAL) or self._is_lost):
            with suppress(OSError), storage.impatience():
                self._renew()

    def _renew(self) -> None:
        with self._writing:
            if self._released.is_set() or self._is_lost:
                return
            before = self._renewed
            if is_there := storage.exists(self._claim):
                self._write()
            # This process may have been frozen between those two calls.
            self._is_lost = not is_there or (time.monotonic() - before > EXPIRY and bool(self._other_claims()))
            if self._is_lost:
                storage.delete(self._claim)

    def _write(self) -> None:
        began = time.monotonic()
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine()}
        atomic.write(self._claim, json.dumps(claim | {"expires": time.time() + EXPIRY}).encode())
        self._renewed = began

    def _other_claims(self) -> list[Path]:
        names = storage.files_under(self._folder)
        return [self._folder / name for name in names if name.endswith(".json") and name != self._claim.name]

    def _outwait(self, file: Path) -> None:
        """Remove a dead job's claim."""
        if (claim := _read(file)) and not _has_ended(claim):
            owner = f"process {claim['pid']} on {claim['host']}"
            if (seconds := min(claim["expires"] - time.time(), EXPIRY)) > 0:
                say(f"{self._output} belongs to {owner}. If that is dead, its lease expires in {seconds:.0f} s.")
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not _has_ended(claim):
                time.sleep(min(RENEWAL / 4, seconds))
                if not (now := _read(file)):
                    break
                if now != claim:
                    raise OutputInUse(
                        f"{self._output} is in use by {owner}. Stop that job, or use another output. "
                        f"The lease of a dead job expires after {EXPIRY:g} s."
                    )
        storage.delete(file)


def _read(file: Path) -> dict[str, Any] | None:
    try:
        return json.loads(storage.read(file))
    except (FileNotFoundError, ValueError):
        return None


def _has_ended(claim: dict[str, Any]) -> bool:
    """Whether a claim's process is known to be dead: on this machine, or an earlier run in this very process."""
    if claim["machine"] != _machine():
        return False
    try:
        return claim["pid"] == os.getpid() or psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _machine() -> str:
    """Identify the namespace of process IDs. Containers may share a host's name, and machines may too."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
