"""The part of the answer that compares ways to train on --docs without packing them."""

import shlex
from typing import Any

from ringspan.cli.plan.configs import joining_flags, machines_for, mixes_precision
from ringspan.planner.search import Search
from ringspan.planner.unpacked import Size, compare, recommend


def unpacked_report(search: Search, lengths: list[int], batch_size: int, script: str) -> dict[str, Any]:
    choices = compare(search, lengths, batch_size)
    best = recommend(choices)
    return {
        "batch_size": batch_size,
        "choices": [
            {
                "cp": each.cp,
                "options": each.setup.changes,
                "fits": each.fits,
                "total_bytes": each.memory.total,
                "step_seconds": each.seconds,
                "tokens_per_second": each.tokens / each.seconds,
            }
            for each in choices
        ],
        "recommended": best and best.cp,
        "command": best and _command(search, best.cp, script),
    }


def _command(search: Search, cp: Size, script: str) -> str:
    """It needs no config file, because the one that the planner writes has the ring of the packed rows."""
    training, machines = search.job.training, machines_for(search.gpus)
    flags = [f"--num_processes {search.gpus} --num_machines {machines}{joining_flags(search.gpus)}"]
    if training.zero is not None:
        offloaded = {None: (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}[training.zero_offload]
        flags += [
            f"--use_deepspeed --zero_stage {training.zero}",
            *(f"--offload_{key}_device cpu" for key in offloaded),
        ]
        flags += ["--deepspeed_multinode_launcher standard"] * (machines > 1)
    elif search.gpus > 1:
        flags.append("--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP")
        flags.append("--fsdp_reshard_after_forward true")
    flags += ["--mixed_precision bf16"] * (training.zero is not None or mixes_precision(search.job))
    size = f" --set cp={cp}" * (cp != 1)
    return f"accelerate launch {' '.join(flags)} -m ringspan run{size} --set memory=auto {shlex.quote(script)}"
