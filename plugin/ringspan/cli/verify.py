"""`ringspan verify`: a training step with and without the ring, on ranks of its own."""

import argparse
import copy
import sys
from functools import partial

import torch
import torch.distributed as dist
import transformers

from ringspan.cli.launcher import FAILED, REFUSED, RanksFailed, run_on_own_ranks
from ringspan.comm.transport import as_transport
from ringspan.errors import UnsupportedError
from ringspan_patches.verify.batches import make_batches
from ringspan_patches.verify.compare import TOLERANCE, Outcome, compare, loss_or_outputs
from ringspan_patches.verify.images import has_vision
from ringspan_patches.verify.models import architecture_of, build_model, with_ring_attention

_FOR_OTHER_MODELS = "For a model that is not from transformers, call ringspan.verify(model, batch) in Python."
EXACT, MISMATCH = 0, 1  # exit codes, beside FAILED and REFUSED


def main(args: argparse.Namespace) -> int:
    try:
        transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        problem = f"cannot read the config of {args.model}. Give a hub name or a folder. {_first_line(error)}"
        print(f"ringspan verify: {problem} {_FOR_OTHER_MODELS}", file=sys.stderr)
        return FAILED
    device = "cuda" if torch.cuda.device_count() >= args.cp else "cpu"
    print(
        f"{args.model}{' (shrunk)' * args.shrink}, cp={args.cp} on {device}, {args.seq_len} tokens per sequence",
        flush=True,
    )
    try:
        return run_on_own_ranks(partial(_verify, args, device), args.cp, device)
    except (RanksFailed, UnsupportedError) as error:
        print(f"Could not check the model. {error}", file=sys.stderr)
        return FAILED


def _verify(args: argparse.Namespace, device: str) -> int:
    rank = dist.get_rank()
    if device == "cuda":
        torch.backends.cudnn.allow_tf32 = False
    config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    weights = None if args.shrink else args.model
    model = with_ring_attention(build_model(config, weights, args.trust_remote_code, architecture_of(config))).to(
        device
    )
    if rank == 0:
        print(f"Checking {type(model).__name__}.", flush=True)
    batches, plain = make_batches(model, args.seq_len), copy.deepcopy(model) if rank == 0 else None
    if rank == 0 and has_vision(model) and not any("pixel_values" in batch for batch in batches.values()):
        print("image   not checked: pass ringspan.verify a batch from this model's own processor.")
    tolerance = TOLERANCE if args.tolerance is None else args.tolerance
    try:
        outcomes = compare(plain, model, batches, as_transport(None), tolerance, loss_or_outputs, args.bf16)
    except UnsupportedError as refusal:
        outcomes = [Outcome("model", str(refusal))]
    return _report(outcomes) if rank == 0 else EXACT


def _report(outcomes: list[Outcome]) -> int:
    print(*outcomes, sep="\n")
    if any(not outcome.exact and not outcome.refusal for outcome in outcomes):
        return MISMATCH
    return REFUSED if any(outcome.refusal for outcome in outcomes) else EXACT


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
