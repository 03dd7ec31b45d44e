"""Check the model types of the installed transformers and diffusers, and write the support table.

python -m tests.sweep docs/supported-models.md    all types; rewrites the page
python -m tests.sweep - llama t5/seq2seq          some types, printed only
"""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(TRANSFORMERS_VERBOSITY="critical", PYTHONWARNINGS="ignore", TORCH_LOGS="-all")  # for the workers

import resource
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ringspan_patches.model.family import families
from tests.support.ranks import Ranks
from tests.sweep import checks, diffusion
from tests.sweep.checks import CP, LENGTH, TOLERANCE

MOST_BYTES = 6 * 2**30  # for each worker: a size that was not shrunk must fail its type, and not the machine
BESIDE_THE_RING = {
    "tiles": "`tile_tokens`",
    "shared prefixes": "Shared prefixes",
    "padding": "Labels on padding",
    "decoding": "`ringspan.generate`",
    "tp": "tp 2",
    "pp": "pp 2",
    "ddp": "Text alone, DDP",
    "fsdp": "Text alone, FSDP",
}
TITLES = {
    "": "language and image-text models",
    "seq2seq": "sequence to sequence, `/seq2seq`",
    "speech": "speech to text, `/speech`",
    "ctc": "CTC, `/ctc`",
    "diffusers": "diffusers' transformers, `/diffusers`",
}
DECLARED = {kind for family in families() if family.layers and family.is_decoder for kind in family.model_types}


def check_all_ways(kind, ranks):
    """A verdict and a remark for the ring, and for each other way if the ring is exact."""

    def on_ranks(world, function, *args, **kwargs):
        try:
            return ranks(world, function, kind, *args, **kwargs)[0]
        except (AssertionError, EOFError) as failure:
            return "WRONG", (str(failure) or "A rank died.").strip().splitlines()[-1]

    results = {"ring": on_ranks(1, checks.check)}
    if results["ring"][0] == "exact" and "/" not in kind:
        results["tiles"] = on_ranks(1, checks.check, tile_tokens=4)
        if kind in DECLARED:
            results |= {name: on_ranks(1, checks.check_capability, name) for name in checks.CAPABILITIES}
        results |= {axis: on_ranks(2, checks.check_on_mesh, axis) for axis in ("tp", "pp")}
        if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            results |= {way: on_ranks(2, checks.check_text_beside_images, way) for way in ("ddp", "fsdp")}
    return results


def page(results):
    def kinds(verdict, way="ring"):
        return {kind: ways[way][1] for kind, ways in results.items() if ways.get(way, [None])[0] == verdict}

    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    def counted(way, task=""):
        found = (kinds(verdict, way) for verdict in ("exact", "refused", "WRONG"))
        return " | ".join(str(sum(kind.partition("/")[2] == task for kind in each)) for each in found)

    exact, unbuilt = kinds("exact"), kinds("not built")
    lines = [
        "# Supported models\n",
        f"`make sweep` writes this page. It was measured on CPU with transformers {transformers.__version__} and",
        f"diffusers {version('diffusers')}, on a tiny model of each type. A type without a suffix is a causal-LM",
        "or image-text model. Each transformers model is saved and loaded from its files, and all are switched",
        "between `eval()` and `train()` before each step. Exact means that the loss and every gradient are within",
        f"{TOLERANCE:g} of one process, in fp32 or, where rounding alone exceeds that, in fp64.\n",
        "| Check | Exact | Refused | Wrong |\n|---|---|---|---|",
        *(f"| The ring: {title} | {counted('ring', task)} |" for task, title in TITLES.items()),
        *(f"| {title} | {counted(way)} |" for way, title in BESIDE_THE_RING.items()),
        f"\nThe ring has {CP} ranks, and gets plain, packed and padded rows of {LENGTH} tokens, and one with an image.",
        "Decoders have eager attention, and [other models](any-model.md) SDPA if they support it.",
        "The other checks cover the language and image-text types that are exact on the ring: shared prefixes,",
        "padding and generation those",
        "whose family declares layers, tp and pp those that have a plan, and",
        '"text alone" the image-text types, on two replicas of which first none and then one has an image.\n',
        "## Exact on the ring\n",
        "| Types | Remark |\n|---|---|",
        *(f"| {listed(k for k in exact if exact[k] == remark)} | {remark} |" for remark in sorted(set(exact.values()))),
        "\n## With tensor or pipeline parallelism\n",
        "| Axis | Exact | Refused |\n|---|---|---|",
        *(f"| {way} | {listed(kinds('exact', way))} | {listed(kinds('refused', way))} |" for way in ("tp", "pp")),
        "\n## Refused on the ring\n",
        "| Type | Reason |\n|---|---|",
        *(f"| `{kind}` | {reason} |" for kind, reason in kinds("refused").items()),
        "\n## Not checked\n",
        "The same refusals guard these types, and `ringspan.verify` checks a real one.\n",
        "| Types | Reason |\n|---|---|",
        *(f"| {listed(k for k in unbuilt if unbuilt[k] == why)} | {why} |" for why in sorted(set(unbuilt.values()))),
    ]
    return "\n".join(lines) + "\n"


def all_kinds():
    kinds = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
    for task, auto in checks.TASKS.items():
        kinds += [f"{kind}/{task}" for kind in sorted(auto._model_mapping._model_mapping)]
    return kinds + [f"{name}/diffusers" for name in diffusion.classes()]


def main(target, *kinds):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    results = {}
    for kind in kinds or all_kinds():
        with Ranks() as ranks:
            results[kind] = check_all_ways(kind, ranks)
        for way, (verdict, remark) in results[kind].items():
            print(f"{kind:28} {way:15} {verdict:10} {' '.join(remark.split())[:170]}", flush=True)
    if not kinds:
        Path(target).write_text(page(results))
    return Counter(verdict for ways in results.values() for verdict, _ in ways.values())["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
