"""The `ringspan` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from ringspan import __version__
from ringspan.cli import arguments


class _Command(NamedTuple):
    parse: Callable[[list[str]], argparse.Namespace]
    module: str  # in ringspan.cli, with a `main(args) -> int`; importing it takes seconds
    summary: str


_COMMANDS = {
    "verify": _Command(
        arguments.verify, "verify", "check that a model trains on the ring exactly as it does in one process"
    ),
    "plan": _Command(arguments.plan, "plan.command", "work out memory, balance and a mesh before renting GPUs"),
    "check": _Command(
        arguments.check, "check.command", "check results and speed on this machine's GPUs before a long job"
    ),
    "pretrain": _Command(
        arguments.pretrain, "pretrain.command", "train a language model from a config file, or resume that run"
    ),
    "eval": _Command(
        arguments.evaluate,
        "evaluate.command",
        "measure how well a model uses a long context: loss by position, and needles",
    ),
    "run": _Command(arguments.run, "run", "run a script or a trainer's command as if it began with ringspan.enable()"),
}


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:10}{command.summary}" for name, command in _COMMANDS.items())
    parser = argparse.ArgumentParser("ringspan", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=f"ringspan {__version__}")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher puts it first
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `ringspan COMMAND --help`")
    parsed = parser.parse_args(argv)
    if parsed.command == "run" and parsed.local_rank is not None:
        parsed.arguments.insert(0, f"--local_rank={parsed.local_rank}")
    command = _COMMANDS[parsed.command]
    args = command.parse(parsed.arguments)
    return import_module(f"ringspan.cli.{command.module}").main(args)


if __name__ == "__main__":
    sys.exit(main())
