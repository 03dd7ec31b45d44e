"""The 4-D device mesh, and the view of it that weights are spread over."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ringspan.comm.topology import Topology

AXES = ("pp", "dp", "cp", "tp")  # tp and cp talk the most, so they get neighbouring ranks
REPLICA = "_ringspan_replica"  # the attribute in which a model on a mesh has its dp rank


def init_mesh(cp: int = 1, tp: int = 1, pp: int = 1) -> DeviceMesh:
    """A mesh with the axes ("pp", "dp", "cp", "tp"), in which dp takes the remaining ranks.

    It starts torch.distributed unless that already runs. `mesh.get_group("cp")` is the ring's own
    group, so its transfers never queue behind those of FSDP.
    """
    for name, size in ("cp", cp), ("tp", tp), ("pp", pp):
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    topology = Topology.of_world(world, cp, tp, pp)
    if not dist.is_initialized():
        _start_distributed()
    backend = str(dist.get_backend_config())
    device = "cuda" if "nccl" in backend and torch.cuda.is_available() else "cpu"
    # Naming a backend makes a new group, even where the ring has the same ranks as the world.
    own_group: dict[int | str, Any] = {"cp": backend}
    return init_device_mesh(device, topology.shape, mesh_dim_names=AXES, backend_override=own_group)


def weight_mesh(mesh: DeviceMesh, replicas: int = 1) -> DeviceMesh:
    """The same ranks with dp x cp regrouped as ("replicate", "shard"): to the weights, ring ranks are replicas."""
    ranks = mesh.mesh.reshape(Topology(*mesh.shape).weight_shape(replicas))
    return DeviceMesh(mesh.device_type, ranks, mesh_dim_names=("pp", "replicate", "shard", "tp"))


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")


def _start_distributed() -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if (local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
            raise ValueError(
                f"This machine has {gpus} GPUs for {local_ranks} ranks. Start one rank per GPU, "
                'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # no launcher: a world of one
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
