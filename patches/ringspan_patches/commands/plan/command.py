"""`ringspan plan`: memory, balance and a config, from a model's config alone."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from transformers import AutoConfig

from ringspan.planner.hardware import GPUS, LINKS, Gpu, Hardware
from ringspan.planner.search import LARGEST_RING, MOST_GPUS, MOST_TOKENS, Search
from ringspan.planner.shape import Shape
from ringspan.planner.work import masks_of
from ringspan_patches.commands.plan.lengths import format_length, pack_row, parse_length
from ringspan_patches.commands.plan.read_shape import read_shape
from ringspan_patches.commands.plan.report import as_text, make_report

FITS, DOES_NOT_FIT = 0, 1  # exit codes; argparse fails with 2
_PICTURES = (".png", ".svg", ".pdf", ".jpg")


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        docs, hardware = _row(args), _hardware(args)
        _check_outputs(args)
        search = Search(_shape(args.model), hardware, args.gpus, args.cp)
    except ValueError as error:
        parser.exit(2, f"ringspan plan: {error}\n")

    report, config = make_report(args.model, search, docs), ""
    if configs := report["configs"]:
        config = json.dumps(configs["deepspeed"], indent=2) + "\n" if args.deepspeed else configs["accelerate"]
    print(json.dumps(report, indent=2) if args.json else as_text(report, config))
    try:
        if args.output and config:
            args.output.write_text(config, encoding="utf-8")
        elif args.output:
            print(f"ringspan plan: there is no config to write to {args.output}.", file=sys.stderr)
        if args.plot:
            from ringspan_patches.commands.plan.plot import draw

            mask, _ = max(masks_of(search.shape, docs), key=lambda kind: int((kind[0].stop - kind[0].start).sum()))
            draw(report, docs, mask, args.plot)
    except OSError as error:
        parser.exit(2, f"ringspan plan: {error}\n")
    return FITS if report["fits"] else DOES_NOT_FIT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ringspan plan",
        description="Work out memory, balance and a config for full training in bf16 with AdamW. It needs no GPU.",
        epilog="Exit codes: 0 it fits, 1 it does not, 2 bad input.",
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder, or a config.json")
    add("--seq-len", required=True, metavar="N", help="tokens in a row: 131072, 128k or 1M")
    add("--gpus", required=True, type=int, metavar="G", help="GPUs in all")
    add("--cp", type=int, help="ranks in a ring (default: the recommended number)")
    add("--docs", nargs="+", metavar="LENGTH", help="document lengths, or files of them; repeated to fill the row")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the attention matrix and the work per rank")
    add("--deepspeed", action="store_true", help="recommend a DeepSpeed config, not an accelerate one")
    add("--output", type=Path, metavar="FILE", help="write the recommended config")
    add = parser.add_argument_group("hardware", "Figures replace those of the named GPU or link.").add_argument
    add("--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100")
    add("--link", type=str.lower, choices=LINKS, help="default: the GPU's own for a ring of up to 8, else ib400")
    add("--memory", type=float, metavar="GIB", help="one GPU's memory")
    add("--tflops", type=float, help="one GPU's dense bf16 peak")
    add("--bandwidth", type=float, metavar="GB_PER_S", help="the link's, in one direction")
    add("--host-memory", type=float, metavar="GIB", default=192, help="what one GPU may offload (default: 192)")
    return parser


def _row(args: argparse.Namespace) -> list[int]:
    if (length := parse_length(args.seq_len)) > MOST_TOKENS:
        raise ValueError(f"--seq-len {args.seq_len} is past the planner's limit. Ask for {format_length(MOST_TOKENS)}.")
    return pack_row(args.docs, length) if args.docs else [length]


def _hardware(args: argparse.Namespace) -> Hardware:
    if not 1 <= args.gpus <= MOST_GPUS:
        raise ValueError(f"--gpus must be from 1 to {MOST_GPUS}, not {args.gpus}.")
    sizes = [cp for cp in range(1, LARGEST_RING + 1) if not args.gpus % cp]
    if args.cp not in (None, *sizes):
        nearest = min(sizes, key=lambda cp: abs(cp - args.cp))
        raise ValueError(
            f"--cp must divide --gpus and be at most {LARGEST_RING}. The nearest to {args.cp} is {nearest}."
        )
    for name in "memory", "tflops", "bandwidth", "host_memory":
        least = 0 if name == "host_memory" else 0.001
        if (figure := getattr(args, name)) is not None and not least <= figure <= 1e6:
            raise ValueError(f"--{name.replace('_', '-')} must be from {least} to a million, not {figure:g}.")
    named = GPUS[args.gpu]
    gpu = Gpu(args.memory or named.memory, args.tflops or named.tflops, named.bandwidth)
    return Hardware(gpu, args.host_memory, args.bandwidth or LINKS.get(args.link))


def _check_outputs(args: argparse.Namespace) -> None:
    for file in filter(None, (args.plot, args.output)):
        if file.is_dir() or not file.parent.is_dir():
            raise ValueError(f"Cannot write {file}. Name a file in a folder that exists.")
    if args.plot and args.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"The --plot file must end in one of {', '.join(_PICTURES)}.")
    if args.plot and not find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib. Install it with: pip install "ringspan[plot]"')
    if args.output and args.deepspeed != (args.output.suffix == ".json"):
        raise ValueError("The --output file must end in .json with --deepspeed, and in .yaml without it.")


def _shape(model: str) -> Shape:
    try:
        return read_shape(AutoConfig.from_pretrained(model, trust_remote_code=False))
    except Exception as error:  # a config is checked by its own class, which may raise anything
        cause = " ".join(str(error).split("\n")[:2])[:300]
        raise ValueError(
            f"Cannot plan for {model}. Give the hub name, folder or config.json of a causal language model. {cause}"
        ) from error
