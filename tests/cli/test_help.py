"""The command line answers questions about itself without importing a heavy library."""

import pytest

import ringspan
from tests.support.files import run_python

SCRIPT = """
import runpy, sys
try:
    runpy.run_module("ringspan", run_name="__main__")
finally:
    print("imported:", sorted({"torch", "transformers", "numpy", "datasets"} & sys.modules.keys()))
"""
COMMANDS = "verify", "plan", "check", "pretrain", "eval", "run"


@pytest.mark.parametrize(
    ("line", "exit_code", "answer"),
    [
        ("--help", 0, "usage: ringspan"),
        ("--version", 0, f"ringspan {ringspan.__version__}\n"),
        *((f"{command} --help", 0, f"usage: ringspan {command}") for command in COMMANDS),
        ("run --help", 0, "tile_tokens=0"),
        ("", 2, "required: command"),
        ("verify model --cp 0", 2, "--cp must"),
        ("plan model --seq-len 8k --gpus 8 --gpu abacus", 2, "invalid choice"),
        ("check nothing", 2, "there is no part"),
        ("pretrain --init run.yaml steps=1", 2, "--init takes no"),
        ("eval model --lengths long", 2, "is not a length"),
        ("run --set tile_token=8 -m train", 2, "Write 'tile_tokens'"),
    ],
)
def test_help_version_and_usage_errors(line, exit_code, answer):
    code, output = run_python("-c", SCRIPT, *line.split())
    assert code == exit_code and answer in output and "imported: []" in output, output
