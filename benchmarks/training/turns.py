"""Training runs that take turns, one step at a time.

Each has its own processes, because trainers, DeepSpeed and the contenders all keep global state. Between its turns a
run sleeps on a pipe, so only one uses the cores, and the machine's drift reaches all alike.
"""

import ctypes
import gc
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from random import Random
from typing import Any

from benchmarks.harness import join_world
from benchmarks.training.interfaces import EndStep
from benchmarks.training.workloads import RANKS, Gradients

_STEP, _GRADIENTS = "step", "gradients"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_TIMEOUT = 300  # seconds
_IMPORTED_ON_FIRST_USE = (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "ringspan.training.checkpoints",
    "ringspan_patches.integrations.enable",
    "ringspan_patches.parallel.parallelize",
    "torch.distributed._tools",
)


def preload() -> None:
    """Do once what each rank would do in its first step, and what takes seconds. It patches nothing."""
    for name in _IMPORTED_ON_FIRST_USE:
        import_module(name)
    gc.freeze()  # or a collection in a forked rank would copy all that has been imported


class Run:
    """The ranks of one training loop. They are forked, to skip the slow imports."""

    def __init__(self, name: str, loop: Callable[[EndStep], None]) -> None:
        self.name = name
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        context = get_context("fork")
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._folder.name, loop, theirs, ours), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def step(self) -> float:
        """Seconds until the last rank has done the next step. The first one includes the loop's set-up."""
        start = time.perf_counter()
        self._ask(_STEP)
        return time.perf_counter() - start

    def gradients(self) -> list[Gradients]:
        """Those of the last step, as each rank has them."""
        return self._ask(_GRADIENTS)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def _ask(self, request: str) -> list[Any]:
        for pipe in self._pipes:
            pipe.send(request)
        answers: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            if not (ready := wait(waiting, _TIMEOUT)):
                raise TimeoutError(f"{self.name} hangs.")
            try:
                answers |= {pipe: pipe.recv() for pipe in ready}
            except EOFError:
                raise RuntimeError(f"A rank of {self.name} has ended. Its error is above.") from None
        return list(answers.values())


def take_turns(runs: list[Run], step: int) -> dict[str, float]:
    """In a new order each round, so that no run always follows the same other one."""
    return {run.name: run.step() for run in Random(step).sample(runs, len(runs))}


def _serve(rank: int, folder: str, loop: Callable[[EndStep], None], pipe: Connection, other_end: Connection) -> None:
    def end_step(gradients: Callable[[], Gradients]) -> None:
        pipe.send(None)
        while pipe.recv() == _GRADIENTS:
            pipe.send_bytes(pickle.dumps(gradients()))  # `send` would pass the tensors through shared memory

    other_end.close()  # so that the rank ends if the benchmark is killed
    os.dup2(2, 1)  # stdout is for the table
    os.chdir(folder)
    _keep_freed_memory()
    pipe.recv()
    join_world(rank, RANKS, f"{folder}/store")
    loop(end_step)


def _keep_freed_memory() -> None:
    """As a GPU's caching allocator does. glibc gives memory back, and who then pays for page faults is luck."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
