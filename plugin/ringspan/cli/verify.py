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
from ringspan_patches.verify.compare import MOST_RANKS, TOLERANCE, Outcome, compare
from ringspan_patches.verify.images import has_vision
from ringspan_patches.verify.models import build_model

EXACT, MISMATCH = 0, 1  # exit codes, beside FAILED and REFUSED
_LONGEST = 16384  # the reference builds whole attention matrices


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "ringspan verify",
        description="Run a training step with and without the ring, and compare the loss and every gradient.",
        epilog="Exit codes: 0 exact, 1 mismatch, 2 could not check, 3 refused.",
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--cp", type=int, default=2, help="ranks in the ring (default: 2)")
    parser.add_argument("--shrink", action="store_true", help="check a tiny random model of the same architecture")
    parser.add_argument("--seq-len", type=int, default=61, help="tokens in a row (default: 61)")
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="relative error allowed (default: 1e-5)")
    parser.add_argument("--bf16", action="store_true", help="use autocast, and with it a GPU's fused kernels")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    args = parser.parse_args(argv)
    if not (1 <= args.cp <= MOST_RANKS and 16 <= args.seq_len <= _LONGEST):
        parser.error(f"--cp must be from 1 to {MOST_RANKS}, and --seq-len from 16 to {_LONGEST}")

    try:
        transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the config of {args.model}. Give a hub name or a folder. {_first_line(error)}")
    device = "cuda" if torch.cuda.device_count() >= args.cp else "cpu"
    print(f"{args.model}{' (shrunk)' * args.shrink}, cp={args.cp} on {device}, {args.seq_len} tokens a row", flush=True)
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
    model = build_model(config, None if args.shrink else args.model, args.trust_remote_code).to(device)
    batches, plain = make_batches(model, args.seq_len), copy.deepcopy(model) if rank == 0 else None
    if rank == 0 and has_vision(model) and "image" not in batches:
        print("image   not checked: pass ringspan.verify a batch from this model's own processor.")
    try:
        outcomes = compare(plain, model, batches, as_transport(None), args.tolerance, bf16=args.bf16)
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
