"""What a user wants to train, and the ways to spread that over GPUs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from ringspan.costs.hardware import Hardware
from ringspan.options import Options

if TYPE_CHECKING:  # `ringspan plan --help` lists the optimizers, and must not wait for torch
    from ringspan.planner.shape import Shape

BF16, FP32 = 2, 4  # bytes

# For each trained weight: the states that have the weight's own dtype, and any bytes besides.
OPTIMIZERS = {"adamw": (2, 0), "adamw-8bit": (0, 2), "adafactor": (0, 0), "sgd": (0, 0)}


@dataclass(frozen=True)
class Training:
    """The choices that are the user's. Every job computes in bf16, with activation checkpointing."""

    lora: int = 0  # the adapters' rank; 0 trains all weights
    dtype: Literal["fp32", "bf16", "nf4"] = "fp32"  # of the stored weights; nf4 is QLoRA's. Adapters are in fp32.
    optimizer: str = "adamw"
    zero: int | None = None  # DeepSpeed's stage; None is FSDP2
    zero_offload: Literal["optimizer", "all"] | None = None
    rows: int | None = None  # in a step; None is one for each ring and pipeline stage
    pipeline: bool = False  # the loop calls `ringspan.pipeline`, so it can have stages, and runs at cp 1 too


@dataclass(frozen=True)
class Job:
    shape: "Shape"
    hardware: Hardware
    training: Training = field(default_factory=Training)


@dataclass(frozen=True, eq=False)
class Setup:
    dp: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    changes: dict[str, Any] = field(default_factory=dict)  # the options that differ from the defaults
    microbatches: int = 1  # of one row each, for each replica in a step

    @cached_property
    def options(self) -> Options:
        return Options(**self.changes)

    @property
    def gpus(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def rows(self) -> int:
        return self.dp * self.microbatches

    @property
    def shards(self) -> int:
        """The ranks that share one copy of the weights."""
        return self.dp * self.cp

    @property
    def ring(self) -> int:
        """The ring's size. Under head parallelism, it runs between groups of ranks."""
        return self.cp // self.options.head_parallel

    @property
    def mesh(self) -> dict[str, int]:
        """dp and cp, and the other axes if they are in use."""
        return {"dp": self.dp, "cp": self.cp} | {name: n for name, n in (("tp", self.tp), ("pp", self.pp)) if n > 1}
