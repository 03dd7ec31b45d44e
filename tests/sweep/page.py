"""The table of supported models, with one row for each family: a folder of transformers, or a class of diffusers."""

import re
from collections import defaultdict
from importlib.metadata import version

from transformers.models.auto.configuration_auto import model_type_to_module_name

from tests.sweep.checks import CP, LENGTH, TOLERANCE

TASKS = {
    "": "language and image-text models",
    "seq2seq": "sequence to sequence",
    "speech": "speech to text",
    "ctc": "CTC",
    "diffusers": "diffusers' transformers",
}
FURTHER_CHECKS = {
    "tiles": "`tile_tokens`",
    "shared prefixes": "Shared prefixes",
    "padding": "Labels on padding",
    "decoding": "`ringspan.generate`",
    "tp": "tp 2",
    "pp": "pp 2",
    "ddp": "A replica without images, DDP",
    "fsdp": "A replica without images, FSDP",
}
_WORDS = {"exact": "yes", "refused": "refused", "WRONG": "**wrong**"}
_NOT_BUILT = "The sweep cannot make a tiny model or a batch for it."  # its output has the error

INTRODUCTION = """\
# Supported models

`make sweep` writes this page, measured on CPU with transformers {transformers} and diffusers {diffusers}.
It loads a tiny model of each type from files. A ring of {cp} ranks gets plain, packed and padded sequences of
{length} tokens, and one with an image. *Exact* means that the loss and every gradient are within {tolerance:g} of one
process, in fp32 or, where rounding alone exceeds that, in fp64. For a model that is not listed, run
[`ringspan verify`](verifying.md).
"""


def page(results):
    """`results` has a verdict and a remark for each check of each type."""
    versions = {name: version(name) for name in ("transformers", "diffusers")}
    built = {kind: checks for kind, checks in results.items() if checks["ring"][0] in _WORDS}
    families, unbuilt = defaultdict(dict), defaultdict(dict)
    for kind, checks in built.items():
        families[family_of(kind)][kind] = checks
    for kind in results.keys() - built.keys():
        if family_of(kind) not in families:
            why = results[kind]["ring"][1]
            unbuilt[_NOT_BUILT if re.match(r"\w+Error: ", why) else why][family_of(kind)] = None
    lines = [
        INTRODUCTION.format(cp=CP, length=LENGTH, tolerance=TOLERANCE, **versions),
        "| Model types | Exact | Refused | Wrong |\n|---|---|---|---|",
        *(f"| The ring: {title} | {counts(built, 'ring', task)} |" for task, title in TASKS.items()),
        *(f"| {title} | {counts(built, check)} |" for check, title in FURTHER_CHECKS.items()),
        "\n## Families\n",
        "Tensor and pipeline parallelism are blank where the model has no plan for them.\n",
        "| Family | Context parallelism | tp | pp | Remarks |\n|---|---|---|---|---|",
        *(row(name, families[name]) for name in sorted(families, key=str.lower)),
        "\n## Not checked\n",
        "| Families | Reason |\n|---|---|",
        *(f"| {', '.join(f'`{name}`' for name in sorted(unbuilt[why]))} | {why} |" for why in sorted(unbuilt)),
    ]
    return "\n".join(lines) + "\n"


def family_of(kind):
    name, _, task = kind.partition("/")
    return name if task == "diffusers" else model_type_to_module_name(name)


def counts(results, check, task=""):
    verdicts = [each[check][0] for kind, each in results.items() if check in each and kind.partition("/")[2] == task]
    return " | ".join(str(verdicts.count(verdict)) for verdict in _WORDS)


def row(name, types):
    def for_each_answer(answers):
        """An answer that holds for only some of the family's types names them."""
        kinds = {answer: [kind for kind in answers if answers[kind] == answer] for answer in answers.values() if answer}
        return "; ".join(
            answer if len(some) == len(answers) else f"{answer} ({', '.join(f'`{kind}`' for kind in some)})"
            for answer, some in kinds.items()
        )

    verdicts = [
        {kind: _WORDS[each[check][0]] for kind, each in types.items() if each.get(check, [None])[0] in _WORDS}
        for check in ("ring", "tp", "pp")
    ]
    remarks = {kind: " ".join(each["ring"][1].split()) for kind, each in types.items()}
    return f"| `{name}` | {' | '.join(map(for_each_answer, [*verdicts, remarks]))} |"
