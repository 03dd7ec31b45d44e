"""The 4-D device mesh, and the view of it that weights are spread over."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ringspan.comm import nccl, timeouts
from ringspan.comm.failures import gather_objects
from ringspan.comm.topology import Topology
from ringspan.options import Options

AXES = ("pp", "dp", "cp", "tp")  # tp and cp talk the most, so they get neighbouring ranks
REPLICA = "_ringspan_replica"  # the attribute in which a model on a mesh has its dp rank
MESH_SHAPE = "_ringspan_mesh_shape"  # and the one in which it has the mesh's sizes


def init_mesh(cp: int = 1, tp: int = 1, pp: int = 1, timeout: int | None = None) -> DeviceMesh:
    """Arrange the job's ranks in a mesh with the axes ("pp", "dp", "cp", "tp"). Every rank must call it.

    Data parallelism, dp, takes the ranks that the other sizes leave. If torch.distributed is not
    running yet, this starts it: with NCCL and one GPU per rank where there are GPUs, with gloo on
    the CPU otherwise, and as a world of one if no launcher has started the script.

    The ring has a separate process group, so its transfers never queue behind those of FSDP.
    So have the other axes: their timeout leaves a default group that you started as it is.

    Args:
        cp: The context-parallel size: the number of ranks in a ring. Each holds 1/cp of a batch's tokens.
        tp: The tensor-parallel size: the number of ranks that split each layer's heads and MLP.
        pp: The number of pipeline stages, for `ringspan.pipeline`.
        timeout: Seconds that a rank waits for another before it ends the job, as the option of that name.
            None keeps what the job has, which is 600 until one is given.

    Returns:
        A torch `DeviceMesh` for `parallelize`, `pipeline` and `PackedStream`. `mesh.get_group("cp")`
        is this rank's ring, and `mesh.get_local_rank("dp")` the index of its data-parallel replica.

    Raises:
        ValueError: A size or the timeout is not a positive integer, pp x cp x tp does not divide
            the world size, or this machine has some GPUs but fewer than it has ranks.
    """
    for name, size in ("cp", cp), ("tp", tp), ("pp", pp):
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    topology = Topology.of_world(world, cp, tp, pp)
    options = {} if timeout is None else {"timeout": timeout}
    Options.parse(options)  # refuse a bad one before anything has started
    if starts_distributed := not dist.is_initialized():
        _start_distributed(world, cp)
    timeouts.make_job_groups(owns_default_group=starts_distributed)
    timeouts.choose(options)
    device = "cuda" if "nccl" in dist.get_backend_config() and torch.cuda.is_available() else "cpu"
    return _mesh_with_own_groups(device, torch.arange(world, device="cpu").view(topology.shape), AXES)


def weight_mesh(mesh: DeviceMesh, replicas: int = 1) -> DeviceMesh:
    """The same ranks with dp x cp regrouped as ("replicate", "shard"): to the weights, ring ranks are replicas."""
    ranks = mesh.mesh.reshape(Topology(*mesh.shape).weight_shape(replicas))
    return _mesh_with_own_groups(mesh.device_type, ranks, ("pp", "replicate", "shard", "tp"))


def expert_mesh(device: str, weight_shape: tuple[int, ...], size: int) -> DeviceMesh:
    """The weights' mesh with its "shard" cut up further: `size` neighbouring ranks hold different experts."""
    pp, replicas, shards, tp = weight_shape
    if shards % size:
        raise ValueError(
            f"expert_parallel={size} does not divide the {shards} ranks that share one copy of the weights, which "
            "are dp x cp over the number of copies. Choose a size that does."
        )
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(pp, replicas, shards // size, size, tp)
    return _mesh_with_own_groups(device, ranks, ("pp", "replicate", "shard", "expert", "tp"))


def stage_group(mesh: DeviceMesh) -> dist.ProcessGroup:
    """This rank's pipeline, under the job's timeout. Every rank must call it.

    torch's schedules wait for a gloo message as long as its group was made to, so on the CPU this is a new group.
    """
    stages = mesh["pp"].size()
    if stages == 1 or mesh.device_type != "cpu":
        return mesh.get_group("pp")
    gather_objects(None)  # the timeout holds for making the group too, so let all ranks arrive first
    pipelines = mesh.mesh.reshape(stages, -1).T.tolist()
    group, _ = dist.new_subgroups_by_enumeration(pipelines, timedelta(seconds=timeouts.seconds()))
    return group


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")


def _mesh_with_own_groups(device: str, ranks: torch.Tensor, axes: tuple[str, ...]) -> DeviceMesh:
    """A mesh that never uses the default group, which torch gives to a world-sized axis with no backend."""
    # Ending a group that was made as "cpu:gloo,cuda:gloo" prints a warning, so plain gloo keeps its short name.
    backend = "gloo" if dist.get_backend() == "gloo" else str(dist.get_backend_config())
    world = dist.get_world_size()

    def names_a_backend(axis: str, size: int) -> bool:
        return axis == "cp" or size == world > 1  # even a ring of one has its own group

    backends = tuple(
        (backend if names_a_backend(axis, size) else None, nccl.ring_group_options() if axis == "cp" else None)
        for axis, size in zip(axes, ranks.shape, strict=True)
    )
    mesh = DeviceMesh(device, ranks, mesh_dim_names=axes, backend_override=backends)
    timeouts.limit(mesh.get_all_groups())
    return mesh


def _start_distributed(world: int, cp: int) -> None:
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
        nccl.give_gloo_nccls_interface(world)
        if cp > 1:
            nccl.add_network_channels()
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # no launcher: a world of one
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
