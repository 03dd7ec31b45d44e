"""`ringspan.parallelize`: the ring, and the weights spread over the mesh."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan import remedies
from ringspan.comm import timeouts
from ringspan.comm.failures import gather_objects
from ringspan.comm.host_copies import upload_all
from ringspan.comm.mesh import AXES, MESH_SHAPE, REPLICA, device_of, expert_mesh, weight_mesh
from ringspan.comm.topology import Topology
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.modules.blocks import Blocks, blocks_with_own_weights, find_blocks
from ringspan.modules.entries import cast_inputs
from ringspan.nn.ddp import replicate
from ringspan.nn.fsdp import Sharding, mixed_precision, replacing_weights, shard_weights
from ringspan.nn.intercept import intercept
from ringspan.nn.weights import equalize_weights
from ringspan.options import OptionArguments, Options
from ringspan_patches.attach import attach, check_attachable
from ringspan_patches.features.reporting import FirstLine
from ringspan_patches.model.attention import configs_of
from ringspan_patches.model.locate import has_decoder, path_to_decoder, transformers_model
from ringspan_patches.model.on_ring import OnRing
from ringspan_patches.parallel.experts.spreading import spread_experts
from ringspan_patches.parallel.experts.stacks import find_stacks, refuse_dense
from ringspan_patches.parallel.export.saving import take_over_saving
from ringspan_patches.parallel.guards import AveragingGuard, refuse_resizing
from ringspan_patches.parallel.loading import check_fillable, materialize
from ringspan_patches.parallel.parts import allow_part_calls
from ringspan_patches.parallel.tensor_parallel import apply_plan, read_plan

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    data_parallel: Literal["fsdp", "ddp"] | None = "fsdp",
    *,
    blocks: "Blocks | None" = None,
    replicas: int = 1,
    compute_dtype: torch.dtype | None = None,
    weights: str | Path | None = None,
    **options: Unpack[OptionArguments],
) -> Model:
    """Put any module on the mesh, in place: one from transformers, PEFT or diffusers, or your own.

    Every rank must call it. All ranks of a ring then pass the same full batch, and get the full batch's loss.
    Add adapters before it, and make the optimizer afterwards.

    Args:
        model: The model. It may be a subclass. One from transformers may be on the meta device.
        mesh: From `init_mesh`, with pp=1. For stages, call `pipeline`.
        data_parallel: "fsdp" shards the weights over dp x cp, and "ddp" keeps a copy on each rank. Both average the
            gradients. With None, the caller averages them over dp x cp.
        blocks: The stack of layers, if the default is wrong: a container of them, its name, their class, or a list of
            those. The hidden states are sharded where they enter, and each layer is a unit of FSDP. A wrong choice
            only costs speed and memory. A transformers decoder needs none, and with one runs as any module does.
        replicas: FSDP keeps this many copies of the weights (HSDP). It must divide dp.
        compute_dtype: Mixed precision: FSDP all-gathers the weights and computes in this dtype. They keep theirs.
        weights: A folder or Hub name with safetensors, from which a model on the meta device is loaded shard by
            shard, with its generation config. Without it, such a model is initialized randomly.
        **options: See the manual's options, or `help(ringspan.options.Options)`. None of them changes the result.

    Returns:
        The same model object, on this rank's device. Its `save_pretrained(folder, dtype=None)` writes the plain
        model's files, and every rank calls it.

    Raises:
        ValueError: An argument or option is not valid.
        UnsupportedError: The model would not behave as in one process. Its first forward may raise this too.
    """
    placement = Placement(
        model, mesh, data_parallel, replicas, compute_dtype, weights, timeouts.choose(options), blocks
    )
    if mesh["pp"].size() > 1:
        raise ValueError(f"This mesh has pp={mesh['pp'].size()}. Call ringspan.pipeline in place of parallelize.")
    ring = placement.apply(model)
    if data_parallel:
        allow_part_calls(ring, model)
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
        blocks: "Blocks | None" = None,
    ) -> None:
        remedies.started(remedies.Start("mesh"))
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
        if (ep := options.expert_parallel) > 1 and data_parallel != "fsdp":
            raise UnsupportedError(
                f'expert_parallel={ep} needs data_parallel="fsdp". For copies of the weights, set `replicas`.'
            )
        if isinstance(model, nn.ModuleList | nn.ModuleDict):
            raise UnsupportedError(f"A {type(model).__name__} has no forward. Parallelize each of the models in it.")
        check_attachable(model, Topology(*mesh.shape), options, blocks)
        inner = transformers_model(model)
        self.blocks = None if has_decoder(model, blocks) else find_blocks(model, blocks)
        on_meta = {weight.is_meta for weight in model.parameters()}
        if True in on_meta:
            check_fillable(model)
        if source is not None and True not in on_meta:
            raise ValueError('`weights` fills an empty model. Build it under `with torch.device("meta"):`.')

        self.model, self.mesh, self.options, self._given_blocks = model, mesh, options, blocks
        self.data_parallel, self.compute_dtype, self.source = data_parallel, compute_dtype, source
        self.tp_plan = read_plan(inner, tp) if tp > 1 else {}
        self.stacks = find_stacks(path_to_decoder(inner)[-1], ep) if ep > 1 else []
        if ep > 1 and not self.stacks:
            raise refuse_dense(inner)
        self.blank = _without_values(model) if True in on_meta else None
        # PEFT saves only the adapters that it finds in the model, and a stage has only some of them.
        self.uncut = _without_values(model) if inner is not model and mesh["pp"].size() > 1 else None
        self.weight_mesh = weight_mesh(mesh, replicas)
        self.fsdp_mesh = self.weight_mesh[("replicate", "shard") if replicas > 1 else "shard"]
        self.expert_mesh = expert_mesh(mesh.device_type, self.weight_mesh.shape, ep) if ep > 1 else None

    def apply(self, root: nn.Module) -> Any:
        """`root` is the module that callers run: the model, or a pipeline stage around it. Returns its `OnRing`."""
        model, inner = self.model, transformers_model(self.model)
        topology = Topology(*self.mesh.shape)
        replicas = GroupTransport(self.mesh.get_group("dp")) if topology.dp > 1 else None
        ring = attach(model, self._connect(), self.options, topology, replicas, self._given_blocks)
        ring.add(FirstLine(topology))
        if self.blocks is not None:  # so that noise which is drawn outside the model is the same in the whole ring
            ring.follow_the_first_ranks_draws(device_of(self.mesh))
        if self.data_parallel:
            guard = AveragingGuard(ring)
            intercept(root, guard)
            ring.add(guard)
        is_sharded = self.data_parallel == "fsdp" or self.tp_plan
        take_over_saving(model, device_of(self.mesh) if is_sharded else None, self.mesh.get_group("pp"), self.uncut)
        if isinstance(inner, PreTrainedModel) and (self.data_parallel or self.tp_plan):
            intercept(inner, refuse_resizing, "resize_token_embeddings")
        with replacing_weights(model):
            self._split_weights(root, ring)
        self._start_averaging(root, ring)
        if self.mesh.device_type == "cuda":  # before FSDP's hook, which would move the batch with a wait
            root.register_forward_pre_hook(partial(_move_batch, device_of(self.mesh)), prepend=True, with_kwargs=True)
        vars(root).update({REPLICA: self.mesh.get_local_rank("dp"), MESH_SHAPE: tuple(self.mesh.shape)})
        return ring

    def _connect(self) -> GroupTransport:
        """The ring. The job's timeout holds for the mesh's groups, as it does for those that were made just now."""
        timeouts.make_job_groups(owns_default_group=False)  # for a mesh that is not from `init_mesh`
        timeouts.limit(self.mesh.get_all_groups())
        gather_objects(None)  # wait patiently here, because some ranks may have taken long to load their model
        return GroupTransport(self.mesh.get_group("cp"))

    def _split_weights(self, root: nn.Module, ring: Any) -> None:
        model, weights = self.model, self.weight_mesh
        if self.tp_plan:
            apply_plan(ring, self.tp_plan, weights["tp"])
        if self.expert_mesh is not None:
            on_this_stage = set(model.modules())
            stacks = [stack for stack in self.stacks if stack.outer in on_this_stage]
            spread_experts(ring, stacks, self.expert_mesh, mp_policy=mixed_precision(self.compute_dtype))
        if self.data_parallel == "fsdp":
            shard_weights(root, self._fsdp_units()[::-1], self.fsdp_mesh, self.compute_dtype)
        if self.blocks is not None and drops_layers(model):
            for module in list(model.modules())[1:]:  # or transformers would run the dropped layers, for FSDP's sake
                vars(module).pop("_is_fsdp_managed_module", None)
        if self.blocks is not None and self.compute_dtype:
            cast_inputs(model, self.blocks, self.compute_dtype)
        if self.blank is not None:
            materialize(model, self.blank, self.source, device_of(self.mesh))

    def _fsdp_units(self) -> list[nn.Module]:
        if self.blocks is None:
            return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        # Under layer drop, each ring would skip other layers, whose weights all rings must gather together.
        is_unsafe = self.mesh["dp"].size() > 1 and drops_layers(self.model)
        return [] if is_unsafe else blocks_with_own_weights(self.model, self.blocks)

    def _start_averaging(self, root: nn.Module, ring: OnRing) -> None:
        if self.data_parallel == "ddp":  # it gives all ranks the first one's weights itself
            ring.average_with(replicate(root.to(self.mesh.device_type), self.weight_mesh.get_group("shard")))
            return
        if self.data_parallel == "fsdp":
            ring.average_with(Sharding(root, self.fsdp_mesh))
        else:
            self.model.to(self.mesh.device_type)
        if self.blank is None:
            equalize_weights(self.model, self.weight_mesh["replicate" if self.data_parallel else "shard"])


def drops_layers(model: nn.Module) -> bool:
    settings = (each for config in configs_of(model.modules()) for each in vars(config).items())
    return any(rate for name, rate in settings if name.endswith("layerdrop"))


@torch.compiler.disable
def _move_batch(device: torch.device, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tuple(upload_all(dict(enumerate(args)), device).values()), upload_all(kwargs, device)


def _without_values(model: Model) -> Model:
    """A copy whose weights are on the meta device."""
    return copy.deepcopy(model, {id(x): nn.Parameter(x.to("meta"), x.requires_grad) for x in model.parameters()})
