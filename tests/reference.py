"""Writes docs/options.md from the definitions of the options, commands and settings: `python -m tests.reference`."""

import argparse
import json
import re
from dataclasses import MISSING, fields
from unittest import mock

from ringspan.__main__ import _COMMANDS
from ringspan.cli.check.parts import PARTS
from ringspan.options import Options
from ringspan.training.pretraining.settings import PretrainSettings, SourceSettings
from tests.support.files import ROOT

PAGE = ROOT / "docs/options.md"
STARTER = ROOT / "plugin/ringspan/cli/pretrain/starter.yaml"
# The page that explains an option or a command.
GUIDES = {
    "route": "[How it works](how-it-works.md)",
    "expert_parallel": "[Parallelism](parallelism.md)",
    "kernel": "[Kernels](how-it-works.md#kernels)",
    "memory": "[A memory budget](memory.md#a-memory-budget)",
    "share_prefixes": "[Shared prefixes](rl.md#shared-prefixes)",
    "outputs": "[Custom code](custom-code.md)",
    "timeout": "[Troubleshooting](troubleshooting.md)",
    "skip_padding": "[Your training loop](own-loop.md)",
    "ringspan verify": "[Verify a model](verifying.md#verify-a-model)",
    "ringspan plan": "[Plan a run](memory.md#plan-a-run)",
    "ringspan check": "[Check a machine](verifying.md#check-a-machine)",
    "ringspan pretrain": "[Pretraining](pretraining.md)",
    "ringspan eval": "[Evaluate a long context](verifying.md#evaluate-a-long-context)",
    "ringspan run": "[Trainers](trainers.md)",
}
INTRODUCTION = """\
<!-- `python -m tests.reference` writes this page. Edit the help texts in the code, and not this file. -->

# Options and commands

## Options

Pass an option by name, as in `ringspan.enable(tile_tokens=8192)`. The same names work in `parallelize`, `pipeline`,
`balance`, `ringspan run --set` and DeepSpeed's `"context_parallel": {"size": 4, ...}` block. The size, `cp`, is
[set separately](trainers.md#set-the-size). No option changes the loss or a gradient by more than rounding, apart from
which units dropout drops. `head_parallel` and `expert_parallel` need a fixed size."""
SETTINGS = """\
## Pretraining settings

These are the keys of the YAML file that `ringspan pretrain` reads. A key that the file leaves out has its default."""


def prose(text):
    """A help text as Markdown. Flags and special tokens become code."""
    return re.sub(r"`.*?`|(--[a-z][\w-]*|<\|\w+\|>)", lambda m: f"`{m[1]}`" if m[1] else m[0], " ".join(text.split()))


def see(name):
    return f" See {GUIDES[name]}." if name in GUIDES else ""


def table(header, lines):
    # GitHub needs a "|" escaped even in code, where Python-Markdown would show the backslash. An entity suits both.
    def cell(text):
        return re.sub(r"`<\|(\w+)\|>`", r"<code>&lt;&#124;\1&#124;&gt;</code>", text)

    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in [header, ["---"] * len(header), *lines])


def options():
    for each in fields(Options):
        default = repr(each.default).replace("'", '"')
        yield f"`{each.name}`", f"`{default}`", prose(each.metadata["help"]) + see(each.name)


def parser_of(command):
    """The parser that a command builds, caught as it is about to parse."""

    def stop(parser, argv):
        raise StopIteration(parser)

    with mock.patch.multiple(argparse.ArgumentParser, parse_args=stop, parse_intermixed_args=stop):
        try:
            command.parse([])
        except StopIteration as stopped:
            return stopped.value


def spelling(action):
    value = action.metavar or action.dest.upper()
    value = {0: "", "?": f"[{value}]", "*": f"[{value} ...]", "+": f"{value} ..."}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def meaning(action):
    text = prose(action.help % vars(action))
    if isinstance(action.choices, range):
        return f"{text}; from {action.choices[0]} to {action.choices[-1]}"
    return f"{text}; one of {', '.join(f'`{each}`' for each in action.choices)}" if action.choices else text


def command_section(command):
    parser = parser_of(command)
    actions = [each for each in parser._actions if each.dest != "help" and each.help != argparse.SUPPRESS]
    usage = [spelling(each) for each in actions if each.required or not each.option_strings]
    usage.insert(0 if actions[-1].nargs == argparse.REMAINDER else len(usage), "[FLAGS]")
    yield f"### {parser.prog}"
    yield f"```text\n{parser.prog} {' '.join(usage)}\n```"
    yield prose(parser.description) + see(parser.prog)
    yield table(["Argument", "Meaning"], [(f"`{spelling(each)}`", meaning(each)) for each in actions])
    if parser.prog == "ringspan check":
        yield table(["Part", "What it checks"], [(f"`{name}`", prose(part.summary)) for name, part in PARTS.items()])
    yield from re.findall(r"Exit codes: .*", parser.epilog)


def default_of(setting):
    value = setting.default if setting.default_factory is MISSING else setting.default_factory()
    return "required" if value is MISSING else "`" + json.dumps(value).replace('"', "") + "`"


def settings():
    """In the order of the starter config, whose comments explain them."""
    comments = dict(re.findall(r"^(\w+):.*?  # (.*)$", STARTER.read_text(), re.MULTILINE))
    defaults = {each.name: default_of(each) for each in fields(PretrainSettings)}
    assert comments.keys() == defaults.keys(), f"{STARTER.name} needs each setting, with a comment."
    return [(f"`{name}`", defaults[name], prose(comment)) for name, comment in comments.items()]


def page():
    source_keys = ", ".join(f"`{each.name}`" for each in fields(SourceSettings))
    blocks = [
        INTRODUCTION,
        table(["Option", "Default", "Meaning"], options()),
        "## Commands",
        *(block for command in _COMMANDS.values() for block in command_section(command)),
        SETTINGS,
        table(["Setting", "Default", "Meaning"], settings()),
        f"Each source in a list under `data` or `validation_data` takes {source_keys}. See [Data](data.md).",
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
