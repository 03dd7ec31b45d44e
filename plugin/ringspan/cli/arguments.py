"""The arguments of each command, and the usage errors that they alone reveal.

Nothing here imports torch, transformers, numpy or datasets, so `--help` and usage errors answer at once.
"""

import argparse
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ringspan.cli.check.parts import PARTS
from ringspan.cli.plan.lengths import parse_length
from ringspan.costs.hardware import GPUS, LINKS
from ringspan.options import Options, check_size, describe_options
from ringspan.planner.job import OPTIMIZERS

MOST_LOCAL_RANKS = 64  # processes that a command starts on one machine
RANKS_ON_ONE_DEVICE = 4  # with fewer, head parallelism leaves no ring
_PART_SECONDS = 440  # with the time to end the ranks, under 8 minutes
_LONGEST_VERIFIED = 16384  # the reference materializes the attention matrix


def verify(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringspan verify",
        description="Run a training step with and without context parallelism, and compare the loss and gradients.",
        epilog="Exit codes: 0 exact, 1 mismatch, 2 could not check, 3 refused.",
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--cp", type=int, default=2, help="the context-parallel size (default: 2)")
    parser.add_argument("--shrink", action="store_true", help="check a tiny random model of the same architecture")
    parser.add_argument("--seq-len", type=int, default=61, help="the sequence length (default: 61)")
    parser.add_argument("--tolerance", type=float, help="relative error allowed (default: 1e-5)")
    parser.add_argument("--bf16", action="store_true", help="use autocast, and with it a GPU's fused kernels")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    args = parser.parse_args(argv)
    if not (1 <= args.cp <= MOST_LOCAL_RANKS and 16 <= args.seq_len <= _LONGEST_VERIFIED):
        parser.error(f"--cp must be from 1 to {MOST_LOCAL_RANKS}, and --seq-len from 16 to {_LONGEST_VERIFIED}")
    return args


def plan(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringspan plan",
        description="Find the fastest mesh and options that fit a training job, and how to start it. It needs no GPU.",
        epilog="Exit codes: 0 it fits, 1 it does not, 2 bad input, 3 ringspan refuses the model.",
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder, or a config.json")
    add("--seq-len", required=True, metavar="N", help="the sequence length: 131072, 128k or 1M")
    add("--gpus", required=True, type=int, metavar="G", help="the total number of GPUs")
    add("--cp", type=int, help="the context-parallel size (default: the recommended number)")

    add = parser.add_argument_group("the job").add_argument
    add("--docs", nargs="+", metavar="DOCS", help="document lengths, files of them, a corpus or a token folder")
    add("--field", default="text", help="the corpus's field that holds the text (default: text)")
    add("--format", default="auto", help="the corpus's file format (default: by the files' names)")
    add("--rows", type=int, help="the global batch size, in sequences (default: one for each replica)")
    add("--batch-size", type=int, default=1, metavar="N", help="per-GPU batch size, for unpacked --docs (default: 1)")
    add("--lora", type=int, default=0, metavar="RANK", help="train LoRA on all linear layers, and not the weights")
    dtypes = "(default: bf16 with --lora, else fp32)"
    add("--dtype", choices=["fp32", "bf16", "nf4"], help=f"the weights' dtype; nf4 is QLoRA {dtypes}")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default="adamw", help="the optimizer (default: adamw)")
    add("--zero", type=int, choices=range(4), metavar="STAGE", help="plan for DeepSpeed's ZeRO of this stage")
    add(
        "--zero-offload",
        choices=["optimizer", "all"],
        help="offload the optimizer state to the CPU, or the weights too",
    )

    add = parser.add_argument_group("the answer").add_argument
    add("--deepspeed", action="store_true", help="write a DeepSpeed config, not an accelerate one (default: ZeRO-3)")
    add("--pretrain", action="store_true", help="write a config for `ringspan pretrain`, and search pp too")
    add("--output", type=Path, metavar="FILE", help="write the recommended config")
    add("--script", help="the script that the launch command names (default: train.py, or ringspan pretrain)")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the attention matrix and the work per rank")

    add = parser.add_argument_group("hardware", "Figures replace those of the named GPU or link.").add_argument
    add("--gpu", type=str.lower, choices=GPUS, help="the GPU model (default: that of --measured, or h100)")
    add("--link", type=str.lower, choices=LINKS, help="the GPU interconnect (default: the GPU's, or --network)")
    add("--network", type=str.lower, choices=LINKS, default="ib400", help="the inter-node link (default: ib400)")
    add("--memory", type=float, metavar="GIB", help="one GPU's memory")
    add("--tflops", type=float, help="one GPU's dense bf16 peak")
    add("--bandwidth", type=float, metavar="GB_PER_S", help="the link's bandwidth, in one direction")
    add("--host-memory", type=float, metavar="GIB", default=192, help="CPU memory for each GPU (default: 192)")
    add("--measured", type=Path, metavar="REPORT", help="take the rates from a report of `ringspan check`")
    return parser.parse_args(argv)


def check(argv: list[str]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:14}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "ringspan check",
        description="Check ringspan's results and speed on this machine's GPUs. One GPU is enough.",
        epilog=f"parts:\n{listing}\n\nExit codes: 0 nothing failed, 1 a check failed, 2 could not check.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the parts to run (default: all)")
    add("--report", type=Path, default="ringspan-check.json", help="the file to add to (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses every part on gloo, at small sizes")
    add("--ranks", type=int, help=f"ranks to start (default: one per GPU, or {RANKS_ON_ONE_DEVICE} on a single GPU)")
    add("--timeout", type=int, default=_PART_SECONDS, help="seconds that a part may take (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)

    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    if args.ranks is not None and args.ranks < 2:
        parser.error("--ranks must be at least 2")
    if not 1 <= args.timeout <= 86400:
        parser.error("--timeout must be from 1 to 86400 seconds")
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        parser.error("it starts its own ranks, on one machine. Run it without a launcher.")
    return args


def pretrain(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringspan pretrain",
        description="Train a causal language model. Run it again, and it resumes.",
        epilog=f"Exit codes: 0 finished, {os.EX_TEMPFAIL} stopped by a signal (run it again), 2 failed, "
        "3 another job owns the output. Under torchrun, read OUTPUT/status.json instead.",
    )
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file of settings")
    parser.add_argument("changes", nargs="*", metavar="NAME=VALUE", help="settings that replace the file's")
    parser.add_argument("--init", action="store_true", help="write a commented starter config to CONFIG, and stop")
    parser.add_argument("--ranks", type=int, help="ranks to start (default: all GPUs, or on a CPU what the mesh needs)")
    args = parser.parse_intermixed_args(argv)
    if args.init and args.changes:
        parser.error("--init takes no NAME=VALUE. Edit the file afterwards.")
    return args


def evaluate(argv: list[str]) -> argparse.Namespace:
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
        help="your documents: a file, a folder, a glob, a URL, a dataset on the hub, or a folder of tokens",
    )
    add("--field", default="text", help="the field or column that holds the text (default: text)")
    add("--format", default="auto", help="text, jsonl, json, csv, tsv, parquet or arrow (default: by the files' names)")
    add("--split", default="train", help="the split of a folder or of a dataset on the hub (default: train)")
    add("--subset", help="the configuration of a dataset on the hub")
    add("--control-tokens", action="store_true", help="encode <|endoftext|> and the like in --data as those tokens")
    add("--documents", type=int, default=16, metavar="N", help="score the N longest documents (default: 16)")
    add("--lengths", nargs="+", metavar="N", help="tokens in a prompt: 8192, 32k (default: up to the trained context)")
    depths = "the needle's depth in the prompt (default: 0 25 50 75 100)"
    add("--depths", nargs="+", type=int, default=[0, 25, 50, 75, 100], metavar="PERCENT", help=depths)
    add("--needles", type=int, default=3, metavar="N", help="needles at each length and depth, or 0 (default: 3)")
    add("--seed", type=int, default=0, help="chooses the needles and the text around them (default: 0)")
    add("--no-chat-template", action="store_true", help="ask in plain text, even if the model has a template")
    add("--cp", type=int, help="the context-parallel size (default: all ranks or GPUs, or 2 on a CPU)")
    dtypes = "float32", "bfloat16", "float16"
    add("--dtype", choices=dtypes, help="the dtype (default: the model's on GPUs, and float32 on a CPU)")
    add(
        "--output", type=Path, default=Path("outputs/eval"), metavar="FOLDER", help="for results (default: %(default)s)"
    )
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


def run(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringspan run",
        description="Run a script or a program as if it and its Python children began with\nringspan.enable().",
        epilog=f"options of --set, with their defaults:\n{describe_options()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as in `python -m`")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of enable(), such as cp=4, cp=dynamic or memory=auto; repeat it for more",
    )
    parser.add_argument("--checkpointing", action="store_true", help="turn on activation checkpointing on the ring")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="what to run")
    args = parser.parse_args(argv)

    if not args.command:
        parser.error("name the script to run")
    args.is_a_program = not args.module and not Path(args.command[0]).is_file()
    if args.is_a_program and not shutil.which(args.command[0]):
        parser.error(f"there is no script {args.command[0]!r}")
    try:
        args.options = dict(map(parse_setting, args.set))
        check_size(args.options.get("cp", 1))
        Options.parse({name: value for name, value in args.options.items() if name != "cp"})
    except ValueError as error:
        parser.error(f"--set: {error}")
    return args


def parse_setting(setting: str) -> tuple[str, Any]:
    """Split NAME=VALUE, and read the value as a number, a boolean or a string."""
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise ValueError(f"Write NAME=VALUE, such as tile_tokens=8192, not {setting!r}.")
    for number in int, float:
        with suppress(ValueError):
            return name, number(text)
    return name, {"true": True, "false": False}.get(text.lower(), text)
