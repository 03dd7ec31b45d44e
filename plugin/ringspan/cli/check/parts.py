"""The parts that a user can name, in the order in which they run."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name

from ringspan.cli.check.job import Job
from ringspan.cli.check.launch import missing_packages, run_checks
from ringspan.cli.check.results import Result


@dataclass(frozen=True)
class Part:
    summary: str
    checks: str  # "module:list", imported only when the packages that it needs are there
    needs: tuple[str, ...] = ()
    one_process: bool = False
    fresh_ranks: bool = False  # its checks leave state in a process, so each gets new ones
    patience: float = 0.4  # the share of the part's time after which silent ranks count as hung

    def run(self, name: str, job: Job, seconds: float) -> Iterator[Result]:
        deadline = time.monotonic() + seconds
        if missing := missing_packages(self.needs):
            yield Result(name, "skipped", missing)
            return
        try:
            checks = resolve_name(self.checks)
        except Exception as error:  # a package that is there, but broken or too old
            yield Result(name, "failed", f"its checks cannot be imported: {error!r}")
            return
        yield from run_checks(checks, job, deadline, self.patience * seconds, self.fresh_ranks)


_HERE, _MODEL = __package__, ("transformers",)
PARTS = {
    "kernels": Part("every kernel, in a ring that one process plays", f"{_HERE}.attention:PLAYED", one_process=True),
    "ring": Part("every kernel, both routes and head parallelism, between ranks", f"{_HERE}.attention:BETWEEN_RANKS"),
    "models": Part("a small Llama under FSDP2 and DDP", f"{_HERE}.models:PARALLEL", _MODEL),
    "offload": Part("the same with offload and tiles", f"{_HERE}.models:OFFLOAD", _MODEL),
    "compile": Part("the same with compiled layers", f"{_HERE}.models:COMPILED", _MODEL, patience=0.7),
    "recurrent": Part(
        "delta nets and Mamba, with their packages' kernels", f"{_HERE}.recurrent:CHECKS", _MODEL, patience=0.7
    ),
    "trainer": Part(
        "the same under Trainer with cp_size", f"{_HERE}.trainer:CHECKS", (*_MODEL, "accelerate"), fresh_ranks=True
    ),
    "deepspeed": Part(
        "the same under ZeRO with the config flag", f"{_HERE}.zero:CHECKS", (*_MODEL, "deepspeed"), fresh_ranks=True
    ),
    "checkpoint": Part("saving and resuming", f"{_HERE}.resume:CHECKS", (*_MODEL, "safetensors")),
    "kernel-speed": Part(
        "each kernel's TFLOP/s, and the ring's efficiency on one GPU", f"{_HERE}.speed:ON_ONE_GPU", one_process=True
    ),
    "ring-speed": Part("the link's GB/s, and the ring's time beside torch's", f"{_HERE}.speed:BETWEEN_RANKS"),
    "step-speed": Part(
        "a training step's time and memory, beside torch's and the planner's",
        f"{_HERE}.step:CHECKS",
        _MODEL,
        fresh_ranks=True,
    ),
}
