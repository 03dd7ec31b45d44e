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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ringspan_patches.model.family import families
from tests.support.ranks import Ranks
from tests.sweep import checks, diffusion
from tests.sweep.page import page

MOST_BYTES = 6 * 2**30  # for each worker: a size that was not shrunk must fail its type, and not the machine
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


def all_kinds():
    kinds = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
    for task, auto in checks.TASKS.items():
        kinds += [f"{kind}/{task}" for kind in sorted(auto._model_mapping._model_mapping)]
    return kinds + [f"{name}/diffusers" for name in diffusion.classes()]


def check_and_print(kind):
    with Ranks() as ranks:
        results = check_all_ways(kind, ranks)
    for way, (verdict, remark) in results.items():
        print(f"{kind:28} {way:15} {verdict:10} {' '.join(remark.split())[:170]}", flush=True)
    return kind, results


def main(target, *kinds):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with ThreadPoolExecutor(2) as two_at_a_time:  # most checks keep one core busy
        results = dict(two_at_a_time.map(check_and_print, kinds or all_kinds()))
    if not kinds:
        Path(target).write_text(page(results))
    return Counter(verdict for ways in results.values() for verdict, _ in ways.values())["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
