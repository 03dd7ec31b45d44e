"""`ringspan run`: `enable()` for a script that cannot be edited, and for the processes that it starts."""

import argparse
import os
import runpy
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ringspan.options import Options
from ringspan_patches.integrations import children, ring
from ringspan_patches.integrations.enable import enable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "ringspan run",
        description="Run a script or a program as if it and its Python children began with ringspan.enable().",
        allow_abbrev=False,
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as in `python -m`")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of enable(), such as tile_tokens=8192 or offload=true; repeat it for more",
    )
    parser.add_argument("--checkpointing", action="store_true", help="turn on gradient checkpointing on the ring")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")
    parsed = parser.parse_args(argv)
    if not parsed.command:
        parser.error("name the script to run")
    script, *arguments = parsed.command
    is_a_program = not parsed.module and not Path(script).is_file()
    if is_a_program and not shutil.which(script):
        parser.error(f"there is no script {script!r}")
    try:
        flags = _flags(parsed)
    except ValueError as error:
        parser.error(f"--set: {error}")

    # The script gets what the launcher and Python would have given it.
    from_launcher = [] if parsed.local_rank is None else [f"--local_rank={parsed.local_rank}"]
    sys.argv = [script, *from_launcher, *arguments]
    children.pass_on(flags)
    if is_a_program:  # one on the PATH, such as a trainer's own command
        os.execvp(script, sys.argv)
    sys.path[0] = str(Path.cwd() if parsed.module else Path(script).resolve().parent)
    enable()
    ring.obey_the_command_line(**flags)
    if parsed.module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
    return 0


def _flags(parsed: argparse.Namespace) -> dict[str, Any]:
    """Added to those of a `ringspan run` further out, which may have started the launcher."""
    outer = children.inherited()
    options = outer.get("options", {}) | dict(map(_option, parsed.set))
    Options.parse(options)
    return {"options": options, "checkpointing": parsed.checkpointing or outer.get("checkpointing", False)}


def _option(setting: str) -> tuple[str, Any]:
    """`Options` checks the name and the value's type."""
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise ValueError(f"Write NAME=VALUE, such as tile_tokens=8192, not {setting!r}.")
    with suppress(ValueError):
        return name, int(text)
    return name, {"true": True, "false": False}.get(text.lower(), text)
