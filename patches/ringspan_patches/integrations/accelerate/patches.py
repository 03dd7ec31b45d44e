"""What `enable` changes in accelerate."""

from ringspan_patches.integrations.accelerate import experts, prepare, processes, replicas, state, tensor_parallel
from ringspan_patches.integrations.patching import Patch

# What belongs to a rank, and so must not count a ring as one process.
_BY_RANKS = {
    "Exactly one rank is the main process, or the last.": (
        *(f"PartialState.{name}" for name in ("is_main_process", "is_last_process", "use_distributed")),
        "Accelerator.is_last_process",
    ),
    "Each rank saves and loads its own shard and random state.": (
        *(f"Accelerator.{name}_state" for name in ("save", "load")),
        *(f"utils.fsdp_utils.{verb}_fsdp_{what}" for verb in ("save", "load") for what in ("model", "optimizer")),
    ),
    "Any rank may be the one that has something to say.": (
        "Accelerator.check_trigger",
        "logging.MultiProcessAdapter.log",
        "utils.operations.copy_tensor_to_devices",
    ),
}

PATCHES = [
    # Making an Accelerator starts the ring.
    Patch(
        "accelerate:state.AcceleratorState.__init__",
        state.start_if_asked,
        "Reads the size, fills in the mesh and starts the ring.",
        parameters=("cpu", "deepspeed_plugin", "fsdp_plugin", "parallelism_config"),
        needs=("state.AcceleratorState._shared_state", "state.AcceleratorState._reset_state"),
        reads_the_flag=True,
    ),
    Patch(
        "accelerate:ParallelismConfig.__post_init__",
        state.allow_ddp,
        "accelerate refuses cp beside DDP, because its own context parallelism needs FSDP.",
        needs=("ParallelismConfig._set_size",),
    ),
    Patch(
        "accelerate:ParallelismConfig._validate_accelerator",
        state.allow_cpu,
        "accelerate refuses a ParallelismConfig on the CPU.",
    ),
    Patch(
        "accelerate:Accelerator.__init__",
        state.build_the_whole_mesh,
        "The mesh needs its cp axis.",
    ),
    # Preparing models and loaders.
    Patch(
        "accelerate:Accelerator.prepare",
        prepare.prepare_on_the_ring,
        "Models go on the ring before FSDP, DDP or ZeRO wraps them.",
    ),
    Patch(
        "accelerate:Accelerator.prepare_model",
        prepare.prepare_model_on_the_ring,
        "Reference models, and models that are only evaluated, do not pass through `prepare`.",
        parameters=("model", "device_placement", "evaluation_mode"),
    ),
    Patch(
        "accelerate:Accelerator._prepare_tp",
        tensor_parallel.split_by_the_models_plan,
        "accelerate expects a model that is split already.",
    ),
    Patch(
        "accelerate:accelerator.fsdp2_prepare_model",
        experts.shard_experts_first,
        "Under expert_parallel, the experts are sharded over other ranks than their layers.",
        parameters=("accelerator", "model"),
    ),
    Patch(
        "accelerate:Accelerator.get_state_dict",
        prepare.keep_weights_tied,
        "FSDP2 gathers a tied weight once for each of its names, so it would be saved as often.",
        parameters=("model",),
    ),
    Patch(
        "accelerate:Accelerator.maybe_context_parallel",
        prepare.leave_inputs_whole,
        "The model shards its own inputs.",
    ),
    Patch(
        "accelerate:Accelerator._prepare_device_mesh",
        prepare.mesh_without_cp,
        "The loader would otherwise allow for cp a second time.",
    ),
    Patch(
        "accelerate:data_loader.PartialState",
        prepare.state_without_cp,
        "Loaders go by rings, also while their state is saved or loaded.",
    ),
    Patch(
        "accelerate:data_loader.DataLoaderAdapter.__init__",
        prepare.share_batches,
        "The ranks of a ring need the same batch, however random the loader is.",
    ),
    Patch(
        "accelerate:ParallelismConfig.cp_enabled",
        replicas.cp_enabled,
        "Turns off torch's context parallelism, and the refusals that protect it.",
    ),
    # A ring counts as one process.
    Patch(
        "accelerate:utils.operations._gpu_gather",
        processes.gather,
        "Every gather of tensors ends here, and must hold each ring's value once.",
        parameters=("tensor",),
    ),
    Patch(
        "accelerate:utils.operations._gpu_gather_object",
        processes.gather_object,
        "Every gather of objects ends here, and must hold each ring's value once.",
    ),
    Patch(
        "accelerate:Accelerator.pad_across_processes",
        processes.pad_across_processes,
        "It would copy sharded logits into a full tensor.",
        parameters=("tensor", "dim", "pad_index", "pad_first"),
    ),
    Patch(
        "accelerate:utils.operations.reduce",
        processes.reduce,
        "A sum must count each ring once.",
        parameters=("tensor", "reduction"),
        with_aliases=True,
    ),
    *(
        Patch(
            f"accelerate:utils.operations.{name}",
            processes.broadcast,
            "The sender is a ring, and its first rank sends.",
            parameters=("from_process",),
            with_aliases=True,
        )
        for name in ("broadcast", "broadcast_object_list")
    ),
    Patch(
        "accelerate:PartialState.on_process",
        processes.on_process,
        "The function runs once, on the first rank of that ring.",
        parameters=("function", "process_index"),
    ),
    Patch("accelerate:Accelerator.profile", processes.leave_by_ranks, "Each rank writes its own trace."),
    *(
        Patch(f"accelerate:{target}", processes.call_by_ranks, reason, with_aliases=target.startswith("utils."))
        for reason, targets in _BY_RANKS.items()
        for target in targets
    ),
]
