"""`ringspan run`: `enable()` for a script that cannot be edited."""

import argparse
import runpy
import sys
from pathlib import Path

from ringspan_patches.frameworks.enable import enable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "ringspan run", description="Run a script as if it began with ringspan.enable().", allow_abbrev=False
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as in `python -m`")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")
    parsed = parser.parse_args(argv)
    if not parsed.command:
        parser.error("name the script to run")
    script, *arguments = parsed.command
    if not parsed.module and not Path(script).is_file():
        parser.error(f"there is no script {script!r}")

    # The script gets what the launcher and Python would have given it.
    from_launcher = [] if parsed.local_rank is None else [f"--local_rank={parsed.local_rank}"]
    sys.argv = [script, *from_launcher, *arguments]
    sys.path[0] = str(Path.cwd() if parsed.module else Path(script).resolve().parent)
    enable()
    if parsed.module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
    return 0
