"""The parts that a user can name, in the order in which they run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckPart:
    summary: str
    checks: str  # "module:list", imported only when the packages that it needs are there
    needs: tuple[str, ...] = ()
    one_process: bool = False
    fresh_ranks: bool = False  # its checks leave state in a process, so each gets new ones
    patience: float = 0.4  # the share of the part's time after which silent ranks count as hung


_HERE, _MODEL = __package__, ("transformers",)
PARTS = {
    "kernels": CheckPart(
        "every kernel, in a ring simulated in one process", f"{_HERE}.attention:PLAYED", one_process=True
    ),
    "ring": CheckPart(
        "every kernel, both routes and head parallelism, between ranks", f"{_HERE}.attention:BETWEEN_RANKS"
    ),
    "models": CheckPart("a small Llama under FSDP2 and DDP", f"{_HERE}.models:PARALLEL", _MODEL),
    "offload": CheckPart("the same with offload and tiles", f"{_HERE}.models:OFFLOAD", _MODEL),
    "compile": CheckPart("the same with compiled layers", f"{_HERE}.models:COMPILED", _MODEL, patience=0.7),
    "recurrent": CheckPart(
        "delta nets and Mamba, with their packages' kernels", f"{_HERE}.recurrent:CHECKS", _MODEL, patience=0.7
    ),
    "trainer": CheckPart(
        "the same under Trainer with cp_size", f"{_HERE}.trainer:CHECKS", (*_MODEL, "accelerate"), fresh_ranks=True
    ),
    "deepspeed": CheckPart(
        "the same under ZeRO with the config flag", f"{_HERE}.zero:CHECKS", (*_MODEL, "deepspeed"), fresh_ranks=True
    ),
    "checkpoint": CheckPart("saving and resuming", f"{_HERE}.resume:CHECKS", (*_MODEL, "safetensors")),
    "kernel-speed": CheckPart(
        "each kernel's TFLOP/s, and the ring's efficiency on one GPU", f"{_HERE}.speed:ON_ONE_GPU", one_process=True
    ),
    "ring-speed": CheckPart("the link's GB/s, and the ring's time beside torch's", f"{_HERE}.speed:BETWEEN_RANKS"),
    "step-speed": CheckPart(
        "a training step's time and memory, beside torch's and the planner's",
        f"{_HERE}.step:CHECKS",
        _MODEL,
        fresh_ranks=True,
    ),
}
