"""The training job and the hardware that the arguments of `ringspan plan` describe."""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ringspan.cli.plan.configs import Kind
from ringspan.costs.hardware import GPUS, LINKS, Hardware, Measured, gpu_named_in
from ringspan.planner.job import Training
from ringspan.planner.search import LARGEST_RING, MOST_GPUS

_PICTURES = (".png", ".svg", ".pdf", ".jpg")
_MOST_ROWS, _HIGHEST_RANK, _LARGEST_BATCH = 2**20, 2**16, 256


def kind_of(args: argparse.Namespace) -> Kind:
    wants_deepspeed = args.deepspeed or args.zero is not None or args.zero_offload
    if args.pretrain and wants_deepspeed:
        raise ValueError("`ringspan pretrain` shards with FSDP2. Leave out --pretrain, or the flags for DeepSpeed.")
    return "pretrain" if args.pretrain else "deepspeed" if wants_deepspeed else "accelerate"


def training_of(args: argparse.Namespace) -> Training:
    kind = kind_of(args)
    stage = _zero_stage(args) if kind == "deepspeed" else None
    if not 0 <= args.lora <= _HIGHEST_RANK:
        raise ValueError(f"--lora must be from 0 to {_HIGHEST_RANK}, not {args.lora}.")
    if args.rows is not None and not 1 <= args.rows <= _MOST_ROWS:
        raise ValueError(f"--rows must be from 1 to {_MOST_ROWS}, not {args.rows}.")
    if not 1 <= args.batch_size <= _LARGEST_BATCH:
        raise ValueError(f"--batch-size must be from 1 to {_LARGEST_BATCH}, not {args.batch_size}.")
    if args.dtype == "nf4" and not args.lora:
        raise ValueError("Weights in nf4 are frozen. For QLoRA, add --lora RANK.")
    if kind == "pretrain" and (args.lora or args.dtype == "bf16" or args.optimizer != "adamw"):
        raise ValueError("`ringspan pretrain` trains all weights in fp32 with AdamW. Plan that, or drop --pretrain.")
    if stage is not None and args.dtype == "fp32":
        raise ValueError("DeepSpeed keeps the weights in bf16, and its optimizer a copy in fp32. Leave --dtype out.")
    if args.zero_offload and (stage or 0) < (least := 3 if args.zero_offload == "all" else 1):
        raise ValueError(f"--zero-offload {args.zero_offload} needs --zero {least}{' or more' * (least < 3)}.")
    if args.zero_offload and args.optimizer != "adamw":
        raise ValueError(f"With --zero-offload, accelerate swaps {args.optimizer} for Adam. Leave one of them out.")
    dtype: Any = args.dtype or ("bf16" if args.lora or stage is not None else "fp32")
    return Training(args.lora, dtype, args.optimizer, stage, args.zero_offload, args.rows, kind == "pretrain")


def _zero_stage(args: argparse.Namespace) -> int | None:
    """Return the ZeRO stage, or None at cp 1, where the plan is a call of `parallelize` with FSDP2."""
    if args.cp != 1 and len(_ring_sizes(args)) > 1:
        return 3 if args.zero is None else args.zero
    if args.zero is not None or args.zero_offload:
        raise ValueError("At cp 1, DeepSpeed runs without ringspan. Plan a ring of 2 or more, or leave ZeRO out.")
    return None


def _ring_sizes(args: argparse.Namespace) -> list[int]:
    return [cp for cp in range(1, LARGEST_RING + 1) if not args.gpus % cp]


def hardware_of(args: argparse.Namespace) -> Hardware:
    if not 1 <= args.gpus <= MOST_GPUS:
        raise ValueError(f"--gpus must be from 1 to {MOST_GPUS}, not {args.gpus}.")
    sizes = _ring_sizes(args)
    if args.cp not in (None, *sizes):
        nearest = min(sizes, key=lambda cp: abs(cp - args.cp))
        raise ValueError(
            f"--cp must divide --gpus and be at most {LARGEST_RING}. The nearest to {args.cp} is {nearest}."
        )
    for name in "memory", "tflops", "bandwidth", "host_memory":
        least = 0 if name == "host_memory" else 0.001
        if (figure := getattr(args, name)) is not None and not least <= figure <= 1e6:
            raise ValueError(f"--{name.replace('_', '-')} must be from {least} to a million, not {figure:g}.")
    card, measured = _read_report(args.measured) if args.measured else ("h100", Measured())
    if not (known := args.gpu or gpu_named_in(card)) and not (args.memory and args.tflops):
        raise ValueError(f"The planner does not know the report's card, {card}. Give --gpu, or --memory and --tflops.")
    named = GPUS[known or "h100"]
    gpu = named._replace(memory=args.memory or named.memory, tflops=args.tflops or named.tflops)
    return Hardware(gpu, args.host_memory, args.bandwidth or LINKS.get(args.link), LINKS[args.network], measured)


def _read_report(path: Path) -> tuple[str, Measured]:
    try:
        report = json.loads(path.read_bytes())
        rates = {name: float(rate) for name in Measured._fields if (rate := report["rates"].get(name)) is not None}
        card = str(report["machine"]["card"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"--measured needs a report of `ringspan check`, and {path} is not one: {error!r}") from None
    if not rates or not all(0 < rate < math.inf for rate in rates.values()):
        raise ValueError(f"{path} has no usable rates. Run `ringspan check kernel-speed ring-speed` on the GPUs.")
    return card, Measured(**rates)


def check_outputs(args: argparse.Namespace) -> None:
    for file in filter(None, (args.plot, args.output)):
        if file.is_dir() or not file.parent.is_dir():
            raise ValueError(f"Cannot write {file}. Name a file in a folder that exists.")
    if args.plot and args.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"The --plot file must end in one of {', '.join(_PICTURES)}.")
    if args.plot and not find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib. Install it with: pip install "ringspan[plot]"')
    if args.output and (kind_of(args) == "deepspeed") != (args.output.suffix == ".json"):
        raise ValueError("The --output file must end in .json with --deepspeed, and in .yaml without it.")
