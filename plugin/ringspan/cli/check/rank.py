"""What a rank of `ringspan check` does."""

import faulthandler
import os
import warnings
from collections.abc import Iterator

import torch

from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Result


def prepare(job: CheckJob, rank: int) -> None:
    """Set a rank's environment and threads, before it joins the process group."""
    warnings.simplefilter("ignore", FutureWarning)  # every rank would repeat the libraries' plans between results
    os.environ.update(environment(rank, job), OMP_NUM_THREADS="1")  # as torchrun does
    torch.set_num_threads(1)


def environment(rank: int, job: CheckJob) -> dict[str, str]:
    """What NCCL needs to put several ranks on one GPU."""
    if not job.shares_gpus:
        return {}
    return {
        # NCCL refuses two ranks with the same host and the same GPU, so each poses as a host of its own.
        "NCCL_HOSTID": f"ringspan-check-{rank}",
        "NCCL_NET": "Socket",  # and not a cluster's plugin for its own network
        "NCCL_IB_DISABLE": "1",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "LOCAL_RANK": str(rank % job.gpus),  # accelerate gives it to DDP as the GPU's index
    }


def run_check(check: Check, patience: float, job: CheckJob) -> Iterator[Result]:
    def print_the_stack_before_being_ended() -> None:
        faulthandler.dump_traceback_later(0.9 * patience, file=2)

    print_the_stack_before_being_ended()
    for result in check.run(check.name, job):
        yield result
        print_the_stack_before_being_ended()
    if job.gpus:
        torch.cuda.synchronize()  # a fault belongs to the check that caused it
        torch.cuda.empty_cache()  # other ranks may need the memory
    faulthandler.cancel_dump_traceback_later()
