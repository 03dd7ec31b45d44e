"""Check every causal-LM type in the installed transformers, and write the support table.

python -m tests.sweep docs/models.md      all types; rewrites the page from its "## Support table" on
python -m tests.sweep - llama gpt2        some types, printed only
"""

import copy
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ringspan import UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan_patches.verify.batches import make_batches
from ringspan_patches.verify.compare import compare
from ringspan_patches.verify.models import build_model

HEADING = "## Support table"
CP, LENGTH, TOLERANCE = 3, 45, 1e-5
# Default configs that are incomplete, or that leave out the layers for which the family is known.
COMPLETIONS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma4_text": {"num_kv_shared_layers": 6},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "phimoe": {"sliding_window": 12},
    "qwen2_moe": {"use_sliding_window": True},
}


def check(kind):
    """A verdict (exact, refused, not built or WRONG) and a remark."""
    try:
        config = transformers.AutoConfig.for_model(kind, **COMPLETIONS.get(kind, {}))
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        model = build_model(config, None)
        batches = make_batches(model, LENGTH)
        assert copy.deepcopy(model).train()(**batches["plain"]).loss.isfinite()
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"

    copies = [copy.deepcopy(model) for _ in range(CP)]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes = play_ring(CP, lambda ring: compare(copies[ring.rank], batches, ring, TOLERANCE))[0]
    except UnsupportedError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    for outcome in outcomes:
        if not outcome.exact and not outcome.refusal:
            return "WRONG", f"{outcome.batch}: {outcome.errors[0]}"
    if outcomes[0].refusal:
        return "refused", outcomes[0].refusal
    remarks = [f"{outcome.batch} rows are refused" for outcome in outcomes if outcome.refusal]
    remarks += ["confirmed in fp64"] * any(outcome.precision == "fp64" for outcome in outcomes)
    messages = " ".join(str(warning.message) for warning in caught)
    remarks += [remark for clue, remark in CAVEATS.items() if clue in messages]
    return "exact", "; ".join(remarks)


CAVEATS = {"way of its own": "whole logits on each rank", "gathered row": "some layers run on the gathered row"}


def table(results):
    def kinds(verdict):
        return {kind: remark for kind, (found, remark) in results.items() if found == verdict}

    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    exact, refused, unbuilt = kinds("exact"), kinds("refused"), kinds("not built")
    lines = [
        f"{HEADING}\n",
        f"`make sweep` writes this section. Measured on CPU with transformers {transformers.__version__}:",
        f"a tiny model of each type at cp {CP}, on plain, packed and padded rows of {LENGTH} tokens.",
        f"Exact means that the loss and every gradient are within {TOLERANCE:g} of one process,",
        "in fp32 or, where rounding alone exceeds that, in fp64.\n",
        f"**{len(exact)} exact, {len(refused)} refused, {len(kinds('WRONG'))} wrong.**\n",
        "| Exact | Remark |\n|---|---|",
        *(f"| {listed(k for k in exact if exact[k] == remark)} | {remark} |" for remark in sorted(set(exact.values()))),
        "\n| Refused | Reason |\n|---|---|",
        *(f"| `{kind}` | {reason} |" for kind, reason in refused.items()),
        f"\nNot checked, because the shrunk default config does not train even in one process: {listed(unbuilt)}.",
        "The same refusals guard them; run `ringspan verify` on a real config.",
    ]
    return "\n".join(lines) + "\n"


def main(page, *kinds):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for kind in kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[kind] = verdict, remark = check(kind)
        print(f"{kind:28} {verdict:10} {' '.join(remark.split())[:170]}", flush=True)
    if not kinds:
        Path(page).write_text(Path(page).read_text().partition(HEADING)[0] + table(results))
    return any(verdict == "WRONG" for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
