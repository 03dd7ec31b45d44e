"""`ringspan eval`: measure on the ranks of a launcher, or on ranks that the command starts."""

import argparse
import os
import sys
from functools import partial

import torch
import torch.distributed as dist

from ringspan.cli.arguments import MOST_LOCAL_RANKS
from ringspan.cli.evaluate.job import EvalJob, prepare
from ringspan.cli.evaluate.measure import measure
from ringspan.cli.evaluate.output import check_folder
from ringspan.cli.launcher import FAILED, REFUSED, RanksFailed, quiet_transformers, run_on_own_ranks
from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.mesh import init_mesh
from ringspan.errors import UnsupportedError

MEASURED = 0  # the exit code, however well or badly the model did


def main(args: argparse.Namespace) -> int:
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
    if cp > (gpus or MOST_LOCAL_RANKS):
        limit = f"{gpus} GPUs" if gpus else f"no GPU, and at most {MOST_LOCAL_RANKS} ranks start on a CPU"
        raise ValueError(f"--cp is {cp}, but this machine has {limit}. Lower it, or launch on several machines.")
    job = prepare(args, device)
    check_folder(args.output)
    try:
        return run_on_own_ranks(partial(_as_own_rank, job, cp), gpus // cp * cp or cp, device)
    except RanksFailed as error:
        if "SIGKILL" not in str(error):
            raise
        raise RanksFailed(
            f"The system ended a rank, most likely for lack of memory: {error}. "
            f"Ask for shorter --lengths. Whatever was measured is in {args.output}."
        ) from error


def _as_own_rank(job: EvalJob, cp: int) -> int:
    measure(job, init_mesh(cp))
    return MEASURED
