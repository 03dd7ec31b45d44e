"""`ringspan run`: `enable()` for a script that cannot be edited, and for the processes that it starts."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from ringspan_patches.integrations import children, ring
from ringspan_patches.integrations.enable import enable


def main(args: argparse.Namespace) -> int:
    script, *arguments = args.command
    outer = children.inherited()  # from a `ringspan run` further out, which may have started the launcher
    flags: dict[str, Any] = {
        "options": outer.get("options", {}) | args.options,
        "checkpointing": args.checkpointing or outer.get("checkpointing", False),
    }

    # The script gets what the launcher and Python would have given it.
    from_launcher = [] if args.local_rank is None else [f"--local_rank={args.local_rank}"]
    sys.argv = [script, *from_launcher, *arguments]
    children.pass_on(flags)
    if args.is_a_program:  # one on the PATH, such as a trainer's own command
        os.execvp(script, sys.argv)
    sys.path[0] = str(Path.cwd() if args.module else Path(script).resolve().parent)
    enable()
    ring.obey_the_command_line(**flags)
    if args.module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
    return 0
