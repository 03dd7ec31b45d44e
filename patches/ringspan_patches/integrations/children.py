"""Reaching the Python processes that this one starts, as a trainer's command line does for its ranks.

They inherit two environment variables. PYTHONPATH makes Python run `startup/sitecustomize.py`, which calls `enable()`
when the child is about to train. The other holds the flags of `ringspan run`, which `enable()` then reads.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_INHERITED = "RINGSPAN_INHERITED"
_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def pass_on(flags: Mapping[str, Any]) -> None:
    os.environ[_INHERITED] = json.dumps(flags)
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *_users_path()])


def inherited() -> dict[str, Any]:
    """The settings that a parent process has passed on through the environment, if any."""
    return json.loads(os.environ.get(_INHERITED, "{}"))


def stop_passing_on() -> None:
    if os.environ.pop(_INHERITED, None) is not None:
        os.environ["PYTHONPATH"] = os.pathsep.join(_users_path())


def _users_path() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
