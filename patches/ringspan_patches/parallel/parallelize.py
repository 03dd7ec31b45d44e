"""`ringspan.parallelize`: the ring, and the weights spread over the mesh."""

import copy
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.mesh import AXES, REPLICA, device_of, weight_mesh
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.nn.data_parallel import (
    ReplicatedForward,
    SameWeightsGuard,
    equalize_weights,
    replacing_weights,
    shard_weights,
)
from ringspan.nn.override import Override
from ringspan.nn.weights import whole_state_dict
from ringspan.options import Options
from ringspan_patches.model.attach import attach, separate_models, transformers_model
from ringspan_patches.model.head.forward import ShardedHead
from ringspan_patches.parallel.loading import materialize
from ringspan_patches.parallel.tensor_parallel import SameInputsGuard, apply_plan, read_plan

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    data_parallel: Literal["fsdp", "ddp"] | None = "fsdp",
    *,
    replicas: int = 1,
    compute_dtype: torch.dtype | None = None,
    weights: str | Path | None = None,
    **options: Any,
) -> Model:
    """Put a transformers model, or a PEFT model around one, on the mesh, in place.

    Every rank of a ring then passes the same whole batch, and gets the whole batch's loss. With
    `data_parallel=None` the caller averages the gradients over dp x cp. Make the optimizer afterwards.

    FSDP keeps `replicas` copies of the weights (HSDP), and computes in `compute_dtype` if given. A model on
    the meta device is loaded shard by shard from `weights`, a folder or a Hub name, or else drawn at random.
    """
    placement = Placement(model, mesh, data_parallel, replicas, compute_dtype, weights, Options.parse(options))
    if mesh["pp"].size() > 1:
        raise ValueError(f"This mesh has pp={mesh['pp'].size()}. Call ringspan.pipeline in place of parallelize.")
    placement.apply(model)
    if data_parallel == "fsdp" and model is not transformers_model(model) and hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")  # PEFT's does not go through its own forward
    return model


class Placement:
    """Where a model's weights go. Making one checks everything, and leaves the model as it is."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        data_parallel: str | None,
        replicas: int,
        compute_dtype: torch.dtype | None,
        source: str | Path | None,
        options: Options,
    ) -> None:
        if data_parallel not in ("fsdp", "ddp", None):
            raise ValueError(f'data_parallel must be "fsdp", "ddp" or None, not {data_parallel!r}.')
        if getattr(mesh, "mesh_dim_names", None) != AXES:
            raise ValueError(f"The mesh must have the axes {AXES}. Make it with ringspan.init_mesh.")
        if compute_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"compute_dtype must be a torch dtype such as torch.bfloat16, not {compute_dtype!r}.")
        if data_parallel != "fsdp" and (replicas != 1 or compute_dtype):
            raise ValueError('replicas and compute_dtype need data_parallel="fsdp". With DDP, use torch.autocast.')
        if (tp := mesh["tp"].size()) > 1 and data_parallel == "ddp":
            raise UnsupportedError(f'DDP cannot hold weights that tp={tp} has split. Use "fsdp" with `replicas`.')
        if (count := len(separate_models(model))) > 1:
            raise UnsupportedError(f"{type(model).__name__} holds {count} transformers models. Parallelize each.")
        inner = transformers_model(model)
        if "_ringspan" in vars(inner):
            raise ValueError("This model is already on a ring. Parallelize it once.")
        on_meta = {weight.is_meta for weight in model.parameters()}
        if True in on_meta and (False in on_meta or inner is not model):
            raise UnsupportedError("Only a plain transformers model, with all of its weights on meta, can be filled.")
        if source is not None and True not in on_meta:
            raise ValueError('`weights` fills an empty model. Build it under `with torch.device("meta"):`.')

        self.model, self.mesh, self.options = model, mesh, options
        self.data_parallel, self.compute_dtype, self.source = data_parallel, compute_dtype, source
        self.tp_plan = read_plan(inner, tp) if tp > 1 else {}
        self.blank = _without_values(model) if True in on_meta else None
        # PEFT saves only the adapters that it finds in the model, and a stage has only some of them.
        self.uncut = _without_values(model) if inner is not model and mesh["pp"].size() > 1 else None
        self.weight_mesh = weight_mesh(mesh, replicas)

    def apply(self, root: nn.Module) -> ShardedHead:
        """`root` is the module that callers run: the model, or a pipeline stage around it."""
        model, inner, weights = self.model, transformers_model(self.model), self.weight_mesh
        timeout = timedelta(seconds=self.options.timeout)
        for group in (*self.mesh.get_all_groups(), *weights.get_all_groups()):
            group.set_timeout(timeout)
        head = attach(model, GroupTransport(self.mesh.get_group("cp"), timeout), self.options)
        with replacing_weights(model):
            if self.tp_plan:
                apply_plan(inner, self.tp_plan, weights["tp"])
                SameInputsGuard(inner, weights["tp"])
            if self.data_parallel == "fsdp":
                layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
                axes = ("replicate", "shard") if weights["replicate"].size() > 1 else "shard"
                shard_weights(root, layers[::-1], weights[axes], self.compute_dtype)
            if self.blank is not None:
                materialize(model, self.blank, self.source, device_of(self.mesh))
        if self.data_parallel == "ddp":
            ReplicatedForward(root, weights["shard"])
        elif self.data_parallel is None:
            model.to(self.mesh.device_type)
        if self.blank is None and self.data_parallel != "ddp":  # DDP does this itself
            equalize_weights(model, weights["replicate" if self.data_parallel else "shard"])
        if self.data_parallel == "fsdp" or self.tp_plan:
            _SaveWhole(model, self.mesh, self.uncut)
        if self.data_parallel:
            head.decoder.guard = SameWeightsGuard(root)
        if self.data_parallel or self.tp_plan:
            _NoResizing(inner, "resize_token_embeddings")
        vars(root)[REPLICA] = self.mesh.get_local_rank("dp")
        return head


def _without_values(model: Model) -> Model:
    """A copy whose weights are on the meta device."""
    return copy.deepcopy(model, {id(x): nn.Parameter(x.to("meta"), x.requires_grad) for x in model.parameters()})


class _NoResizing(Override):
    def __call__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("The weights are already spread over the mesh. Resize before `parallelize`.")


class _SaveWhole(Override):
    """`save_pretrained` for sharded weights: every rank calls it, and rank 0 writes the plain model's files."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, uncut: Any) -> None:
        super().__init__(model, "save_pretrained")
        if uncut is not None:
            self.plain = uncut.save_pretrained
        self.mesh = mesh

    def __call__(self, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if state_dict is not None:
            return self.plain(*args, state_dict=state_dict, **kwargs)
        state_dict = whole_state_dict(self.module, self.mesh.get_group("pp"), device_of(self.mesh))
        with fail_on_all_ranks(OSError, "Rank 0 could not save the model. "):
            if dist.get_rank() == 0:
                self.plain(*args, state_dict=state_dict, **kwargs)
