"""`ringspan.parallelize`: the ring, and the weights spread over the mesh."""

from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.data_parallel import ReplicatedForward, SameWeightsGuard, shard_weights, whole_state_dict
from ringspan.engine.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.mesh import AXES, weight_mesh
from ringspan.options import Options
from ringspan.override import Override
from ringspan_patches.transformers.attach import attach, transformers_model

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, mesh: DeviceMesh, data_parallel: Literal["fsdp", "ddp"] | None = "fsdp", **options: Any
) -> Model:
    """Put a transformers model, or a PEFT model around one, on the mesh, in place.

    Every rank of a ring then passes the same whole batch, and gets the whole batch's loss. With
    `data_parallel=None` the caller averages the gradients over dp x cp. Make the optimizer afterwards.
    """
    settings = Options.parse(options)
    if data_parallel not in ("fsdp", "ddp", None):
        raise ValueError(f'data_parallel must be "fsdp", "ddp" or None, not {data_parallel!r}.')
    if getattr(mesh, "mesh_dim_names", None) != AXES:
        raise ValueError(f"The mesh must have the axes {AXES}. Make it with ringspan.init_mesh.")
    if mesh["tp"].size() > 1 or mesh["pp"].size() > 1:
        raise UnsupportedError("parallelize needs tp=1 and pp=1.")

    ring = mesh.get_group("cp")
    ring.set_timeout(timedelta(seconds=settings.timeout))
    attach(model, GroupTransport(ring), settings)
    if data_parallel is None:
        return model.to(mesh.device_type)

    weights = weight_mesh(mesh)["shard"]
    weights.get_group().set_timeout(timedelta(seconds=settings.timeout))
    if data_parallel == "fsdp":
        shard_weights(
            model,
            [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)][::-1],
            weights,
        )
        _SaveWhole(model)
        if model is not transformers_model(model) and hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")  # PEFT's does not go through its own forward
    else:
        ReplicatedForward(model, weights)
    SameWeightsGuard(model)
    return model


class _SaveWhole(Override):
    """`save_pretrained` for sharded weights: every rank calls it, and rank 0 writes the plain model's files."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "save_pretrained")

    def __call__(self, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if state_dict is not None:
            return self.plain(*args, state_dict=state_dict, **kwargs)
        state_dict, failure = whole_state_dict(self.module), [""]
        try:
            if dist.get_rank() == 0:
                self.plain(*args, state_dict=state_dict, **kwargs)
        except Exception as error:
            failure = [f"{type(error).__name__}: {error}"]
        dist.broadcast_object_list(failure)
        if failure[0]:
            raise OSError(f"Rank 0 could not save the model. {failure[0]}")
