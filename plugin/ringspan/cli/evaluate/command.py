"""`ringspan eval`: the arguments, and who starts the ranks."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from ringspan.cli.evaluate.job import EvalJob, prepare
from ringspan.cli.evaluate.measure import measure
from ringspan.cli.evaluate.output import check_folder
from ringspan.cli.launcher import FAILED, REFUSED, RanksFailed, quiet_transformers, run_on_own_ranks
from ringspan.cli.plan.lengths import parse_length
from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.mesh import init_mesh
from ringspan.errors import UnsupportedError
from ringspan_patches.verify.compare import MOST_RANKS

MEASURED = 0  # the exit code, however well or badly the model did


def main(argv: list[str]) -> int:
    args = _arguments(argv)
    quiet_transformers()
    try:
        return _under_a_launcher(args) if "RANK" in os.environ else _on_own_ranks(args)
    except (ValueError, RanksFailed) as error:
        is_refusal = isinstance(error, UnsupportedError)
        # One write, or the lines of several ranks would run into each other.
        sys.stderr.write(f"ringspan eval: {'refused. ' * is_refusal}{error}\n")
        return REFUSED if is_refusal else FAILED


def _under_a_launcher(args: argparse.Namespace) -> int:
    from_accelerate = int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", 1))  # it also sets 1 if nobody asked
    is_ours = not dist.is_initialized()
    mesh = init_mesh(args.cp or (from_accelerate if from_accelerate > 1 else int(os.environ["WORLD_SIZE"])))
    with fail_on_all_ranks(None):
        job = prepare(args, mesh.device_type)
        if dist.get_rank() == 0:
            check_folder(args.output)
    measure(job, mesh)
    if is_ours:
        dist.destroy_process_group()
    return MEASURED


def _on_own_ranks(args: argparse.Namespace) -> int:
    gpus = torch.cuda.device_count()
    cp, device = args.cp or gpus or 2, "cuda" if gpus else "cpu"
    if cp > (gpus or MOST_RANKS):
        limit = f"{gpus} GPUs" if gpus else f"no GPU, and at most {MOST_RANKS} ranks start on a CPU"
        raise ValueError(f"--cp is {cp}, but this machine has {limit}. Lower it, or launch on several machines.")
    job = prepare(args, device)
    check_folder(args.output)
    try:
        return run_on_own_ranks(partial(_as_own_rank, job, cp), gpus // cp * cp or cp, device)
    except RanksFailed as error:
        if "SIGKILL" not in str(error):
            raise
        raise RanksFailed(
            f"The system ended a rank, most likely for want of memory: {error}. "
            f"Ask for shorter --lengths. Whatever was measured is in {args.output}."
        ) from error


def _as_own_rank(job: EvalJob, cp: int) -> int:
    measure(job, init_mesh(cp))
    return MEASURED


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringspan eval",
        description="Measure how well a model uses a long context: loss by position, and needles by length and depth.",
        epilog="Exit codes: 0 measured, 2 could not measure, 3 refused.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("other_model", nargs="?", help="a second model, to show beside the first")
    add(
        "--data",
        metavar="PATH",
        help="your documents: a file, a folder, a glob, a URL, a data set on the hub, or a folder of tokens",
    )
    add("--field", default="text", help="the field or column that holds the text (default: text)")
    add("--format", default="auto", help="text, jsonl, json, csv, tsv, parquet or arrow (default: by the files' names)")
    add("--split", default="train", help="the split of a folder or of a data set on the hub (default: train)")
    add("--subset", help="the configuration of a data set on the hub")
    add("--control-tokens", action="store_true", help="encode <|endoftext|> and the like in --data as those tokens")
    add("--documents", type=int, default=16, metavar="N", help="score the N longest documents (default: 16)")
    add("--lengths", nargs="+", metavar="N", help="tokens in a prompt: 8192, 32k (default: up to the trained context)")
    depths = "where the needle lies (default: 0 25 50 75 100)"
    add("--depths", nargs="+", type=int, default=[0, 25, 50, 75, 100], metavar="PERCENT", help=depths)
    add("--needles", type=int, default=3, metavar="N", help="needles at each length and depth, or 0 (default: 3)")
    add("--seed", type=int, default=0, help="chooses the needles and the text around them (default: 0)")
    add("--no-chat-template", action="store_true", help="ask in plain text, even if the model has a template")
    add("--cp", type=int, help="ranks in a ring (default: all ranks or GPUs, or 2 on a CPU)")
    dtypes = "float32", "bfloat16", "float16"
    add("--dtype", choices=dtypes, help="default: the model's own on GPUs, and float32 on a CPU")
    add("--output", type=Path, default=Path("outputs/eval"), metavar="FOLDER", help="default: outputs/eval")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    args = parser.parse_args(argv)

    for name, least in ("documents", 1), ("needles", 0), ("cp", 1):
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}, not {value}")
    if not all(0 <= depth <= 100 for depth in args.depths):
        parser.error("--depths are percentages, from 0 to 100")
    if not (args.needles or args.data):
        parser.error("with --needles 0 and no --data, there is nothing to measure")
    if any("," in length for length in args.lengths or ()):  # 256,512 may be one length or two
        parser.error("--lengths takes no commas. Write 4096 8192 for two lengths, and 131072 or 128k for one")
    try:
        args.lengths = sorted(set(map(parse_length, args.lengths or ())))
    except ValueError as error:
        parser.error(f"--lengths: {error}")
    args.depths = sorted(set(args.depths))
    return args
