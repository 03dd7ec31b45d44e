"""One rank's process: it joins the others, and runs each check that the command sends it."""

import faulthandler
import multiprocessing
import os
import socket
import threading
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from ringspan_patches.commands.check.job import Job
from ringspan_patches.commands.check.results import Check


@dataclass(frozen=True)
class Done:
    """A rank's last message about a check. Its results come before it."""

    error: str | None = None
    traceback: str | None = None


def serve(rank: int, job: Job, pipe: Connection) -> None:
    threading.Thread(target=_exit_with_the_command, daemon=True).start()
    faulthandler.enable(2)  # a crash prints where it happened
    warnings.simplefilter("ignore", FutureWarning)  # every rank would repeat the libraries' plans between results
    try:
        _join_the_others(rank, job)
        while (order := pipe.recv()) is not None:
            check, patience = order
            _run(check, patience, job, pipe)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Done(f"{type(error).__name__}: {error}", traceback.format_exc()))
        pipe.recv()  # the command ends all ranks now; leaving first would bury the cause under the others' errors
    dist.destroy_process_group()


def environment(rank: int, job: Job) -> dict[str, str]:
    """What a launcher would set, and what NCCL needs to put several ranks on one GPU."""
    loopback = socket.if_indextoname(1)
    variables = {"RANK": rank, "WORLD_SIZE": job.ranks, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": job.ranks}
    addresses = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    sharing: dict[str, object] = {}
    if job.shares_gpus:
        sharing = {
            # NCCL refuses two ranks with the same host and the same GPU, so each poses as a host of its own.
            "NCCL_HOSTID": f"ringspan-check-{rank}",
            "NCCL_NET": "Socket",  # and not a cluster's plugin for its own network
            "NCCL_IB_DISABLE": 1,
            "NCCL_P2P_DISABLE": 1,
            "NCCL_SHM_DISABLE": 1,
            "LOCAL_RANK": rank % job.gpus,  # accelerate gives it to DDP as the GPU's index
        }
    return {name: str(value) for name, value in (variables | addresses | sharing).items()}


def _join_the_others(rank: int, job: Job) -> None:
    """`init_mesh` would refuse ranks that share a GPU, but it takes a running torch.distributed as it is."""
    os.environ.update(environment(rank, job), OMP_NUM_THREADS="1")  # as torchrun does
    torch.set_num_threads(1)
    if job.gpus:
        torch.cuda.set_device(rank % job.gpus)
    backend = "cpu:gloo,cuda:nccl" if job.gpus else "gloo"
    store = dist.FileStore(str(job.folder / "store"), job.ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=job.ranks)


def _run(check: Check, patience: float, job: Job, pipe: Connection) -> None:
    def print_the_stack_before_being_ended() -> None:
        faulthandler.dump_traceback_later(0.9 * patience, file=2)

    print_the_stack_before_being_ended()
    for result in check.run(check.name, job):
        pipe.send(result)
        print_the_stack_before_being_ended()
    if job.gpus:
        torch.cuda.synchronize()  # a fault belongs to the check that caused it
        torch.cuda.empty_cache()  # other ranks may need the memory
    faulthandler.cancel_dump_traceback_later()
    pipe.send(Done())


def _exit_with_the_command() -> None:
    """If the command is killed, a hung rank must not keep its GPU."""
    if command := multiprocessing.parent_process():
        command.join()
        os._exit(1)
