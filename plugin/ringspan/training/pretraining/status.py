"""status.json, from which a scheduler learns how a run has ended."""

import json
import os
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from ringspan.files import atomic, storage

State = Literal["running", "finished", "stopped", "failed"]

_NAME = "status.json"


def write_status(output: Path, state: State, message: str = "") -> None:
    host, pid, now = socket.gethostname(), os.getpid(), datetime.now(UTC).isoformat(timespec="seconds")
    status = {"state": state, "message": message, "time": now, "host": host, "pid": pid}
    atomic.write(output / _NAME, json.dumps(status, indent=1).encode() + b"\n", writer=f".{host}-{pid}")


def read_status(output: Path) -> dict[str, Any]:
    """Read status.json. It is empty if it cannot be read."""
    with suppress(OSError, ValueError), storage.impatience():
        return json.loads(storage.read(output / _NAME))
    return {}


def report_early_end(output: Path, state: State, message: str) -> None:
    """Record why a run ended, from any rank. The first report stands: the others fail only as a result."""
    with suppress(OSError), storage.impatience():  # the storage may be what has failed
        if read_status(output).get("state") == "running":
            write_status(output, state, message)
