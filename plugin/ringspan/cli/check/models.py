"""A small Llama under `parallelize`, in bf16: its loss and every gradient against the untouched model's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch

import ringspan
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.launch import missing_packages
from ringspan.cli.check.reference import forward_and_backward, judge, make_batch, small_llama
from ringspan.cli.check.results import Check, Result
from ringspan.options import OptionArguments
from ringspan_patches.attach import enable_activation_checkpointing

_mesh = cache(ringspan.init_mesh)  # each new mesh costs NCCL's buffers again


@dataclass(frozen=True)
class ModelSetup:
    data_parallel: Literal["fsdp", "ddp"] = "fsdp"
    options: OptionArguments = field(default_factory=OptionArguments)
    rings: int = 1  # all get the same batch, so their mean gradient is that of one
    checkpointing: bool = False
    compiled: bool = False

    def check(self, name: str, job: CheckJob) -> Iterator[Result]:
        if reason := self._why_unable(job):
            yield Result(name, "skipped", reason)
            return
        model, autocast = self.on_the_ring(small_llama(job), job), self.data_parallel == "ddp"
        # One model takes both batches, so the second meets the buffers and streams that the first has used.
        for label, packed in ("one document", False), ("packed", True):
            batch = make_batch(job, packed)
            outcome = forward_and_backward(model, batch, autocast)
            yield judge(f"{name}, {label}", outcome, small_llama(job), batch, autocast)

    def on_the_ring(self, model: Any, job: CheckJob) -> Any:
        if self.checkpointing:
            enable_activation_checkpointing(model)
        if self.compiled:
            self._compile_layers(model, job)
        compute_dtype = torch.bfloat16 if self.data_parallel == "fsdp" else None
        mesh = _mesh(job.ranks // self.rings)
        return ringspan.parallelize(model, mesh, self.data_parallel, compute_dtype=compute_dtype, **self.options)

    def _compile_layers(self, model: Any, job: CheckJob) -> None:
        torch.compiler.reset()  # an earlier check's graphs would count against the limit on recompiles
        # With the `kernels` package installed, even the plain model needs this to compile a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        backend = "inductor" if job.gpus else "aot_eager"  # on a CPU, Inductor needs a C++ compiler and minutes
        for layer in model.model.layers:
            # FSDP's hooks break the graph. Elsewhere a break is an error, so nothing falls back to eager unseen.
            layer.compile(backend=backend, dynamic=True, fullgraph=self.data_parallel != "fsdp")

    def _why_unable(self, job: CheckJob) -> str | None:
        if job.ranks % (multiple := self.rings * self.options.get("head_parallel", 1)):
            return f"it needs a multiple of {multiple} ranks"
        return missing_packages(["triton"]) if self.compiled and job.gpus else None


def _offloading(**tiles: int) -> ModelSetup:
    options: Any = {"offload": True, **tiles}
    return ModelSetup(options=options, checkpointing=True)


PARALLEL = [
    Check("FSDP2", ModelSetup().check),
    Check("DDP", ModelSetup("ddp").check),
    Check(
        "FSDP2, neighbour route, checkpointing", ModelSetup(options={"route": "neighbour"}, checkpointing=True).check
    ),
    Check("FSDP2, head parallelism", ModelSetup(options={"head_parallel": 2}).check),
    Check("FSDP2, two rings", ModelSetup(rings=2).check),
]
OFFLOAD = [
    Check("offload", _offloading().check),
    Check("offload, tile_kv_heads", _offloading(tile_kv_heads=1).check),
    Check("offload, tile_tokens", _offloading(tile_tokens=24).check),
    Check("offload, both tiles", _offloading(tile_kv_heads=1, tile_tokens=24).check),
]
COMPILED = [
    Check("compiled, DDP", ModelSetup("ddp", compiled=True).check),
    Check("compiled, FSDP2, checkpointing", ModelSetup(compiled=True, checkpointing=True).check),
]
