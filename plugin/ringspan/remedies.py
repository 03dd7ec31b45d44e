"""The words for a remedy, which depend on how the ring was started.

A DeepSpeed script has no mesh, and one under `ringspan run` cannot be given an argument. Whoever starts a ring
calls `started`, and a message asks here when it is made. Until then, the words are those for `ring_attention`.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Framework = Literal["mesh", "accelerate", "trainer", "deepspeed"]  # "mesh" is `parallelize` and `pipeline`


@dataclass(frozen=True)
class Start:
    """How the ring was started, and where an option can be set without a conflict."""

    framework: Framework | None = None
    replicas: int = 1
    ranks_per_replica: int = 1
    by_ringspan_run: bool = False
    in_the_script: Collection[str] = ()  # the options that `enable` was given
    in_deepspeeds_config: Collection[str] = ()
    is_dynamic: bool = False

    @property
    def by_a_flag(self) -> bool:
        return self.framework not in (None, "mesh")


_start = Start()


def started(start: Start) -> None:
    global _start
    _start = start


def start() -> Start:
    return _start


def option(name: str, value: object) -> str:
    """What the user writes to give an option this value. `...` leaves the number to them."""
    in_json = "N" if value is ... else json.dumps(value)
    in_python = repr(value) if isinstance(value, bool) else in_json
    if not _start.by_a_flag:
        return f"{name}={in_python}"
    if name in _start.in_deepspeeds_config:
        return f'"{name}": {in_json} in the DeepSpeed config\'s "context_parallel"'
    if _start.by_ringspan_run and name not in _start.in_the_script:
        return f"`ringspan run --set {name}=" + in_json.strip('"') + "`"
    return f"ringspan.enable({name}={in_python})"


def longer_timeout() -> str:
    if _start.by_a_flag:
        return f"raise the `timeout` option, with {option('timeout', ...)}"
    if _start.is_dynamic:
        return "raise the `timeout` option of balance"
    if _start.framework == "mesh":
        return "raise the `timeout` option of parallelize or pipeline"
    return "raise the `timeout` option of init_mesh, or the timeout of a process group that you made yourself"


def missed_step() -> str:
    """What else a silent rank may have done."""
    rule = " Each forward in training must reach every rank's backward: multiply a loss by zero, but do not drop it."
    return rule * _start.is_dynamic


def same_batch() -> str:
    """How ranks that work on one batch come by the same one."""
    replica = f"torch.distributed.get_rank() // {_start.ranks_per_replica}"
    sampler = f"DistributedSampler(data, num_replicas={_start.replicas}, rank={replica})"
    how = {
        "accelerate": f"pass a loader with no DistributedSampler through accelerator.prepare, or else use {sampler}",
        "trainer": (
            "keep Trainer's own loaders, or have your get_*_dataloader make a loader with no DistributedSampler "
            "and return self.accelerator.prepare(loader)"
        ),
        "deepspeed": f"take the loader from deepspeed.initialize(training_data=...), or else use {sampler}",
    }
    if not _start.by_a_flag:
        return "pick samples by the mesh's dp rank, not the world's."
    return f"{how[str(_start.framework)]}. Seed what is random by {replica}, and evaluate on all ranks."


def keyword(argument: str) -> str:
    """How a keyword, such as "output_logits=True", reaches the model's forward."""
    if _start.framework == "trainer":
        return f"Let the data collator add {argument} to each batch."
    return f"Pass {argument}."


def checkpointing() -> str:
    flag = " with `ringspan run --checkpointing`" if _start.by_ringspan_run else ""
    return f"Turn on activation checkpointing{flag}"


def tp() -> str:
    """The name of tensor parallelism's size."""
    return "tp_size" if _start.by_a_flag else "tp"
