"""The `ringspan` command."""

import argparse
import sys
from importlib import import_module

_COMMANDS = {
    "verify": "check that a model trains on the ring exactly as it does in one process",
    "plan": "work out memory, balance and a mesh before renting GPUs",
    "check": "check results and speed on this machine's GPUs before a long job",
    "pretrain": "train a language model from a config file, or resume that run",
    "eval": "measure how well a model uses a long context: loss by position, and needles",
    "run": "run a script or a trainer's command as if it began with ringspan.enable()",
}
_MODULES = {"eval": "evaluate"}  # a module named eval would hide the builtin


def main() -> int:
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser("ringspan", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher puts it first
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `ringspan COMMAND --help`")
    parsed = parser.parse_args()
    if parsed.command == "run" and parsed.local_rank is not None:
        parsed.arguments.insert(0, f"--local_rank={parsed.local_rank}")
    module = _MODULES.get(parsed.command, parsed.command)
    return import_module(f"ringspan.cli.{module}").main(parsed.arguments)


if __name__ == "__main__":
    sys.exit(main())
