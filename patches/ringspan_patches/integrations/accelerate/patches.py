"""What `enable` changes in accelerate, and in the schedulers and configs that get its process count."""

from ringspan_patches.integrations.accelerate import (
    experts,
    prepare,
    rank_counts,
    replicas,
    schedules,
    state,
    tensor_parallel,
)
from ringspan_patches.integrations.accelerate.replicas import call_without_cp
from ringspan_patches.integrations.patching import Patch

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
        "The mesh needs its cp axis, even if a trainer has hidden cp.",
    ),
    # Preparing models, loaders and schedulers.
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
        "accelerate:Accelerator.prepare_data_loader",
        call_without_cp,
        "Samples are shared out among rings, not ranks.",
    ),
    Patch(
        "accelerate:Accelerator._prepare_device_mesh",
        prepare.mesh_without_cp,
        "The loader would otherwise allow for cp a second time.",
    ),
    Patch(
        "accelerate:data_loader.PartialState",
        prepare.state_without_cp,
        "Loaders read the number of processes from the state.",
    ),
    Patch(
        "accelerate:data_loader.DataLoaderAdapter.__init__",
        prepare.share_batches,
        "The ranks of a ring need the same batch, however random the loader is.",
    ),
    Patch(
        "accelerate:scheduler.AcceleratorState",
        prepare.state_without_cp,
        "A scheduler advances once per process, which must be once per ring.",
    ),
    Patch(
        "accelerate:scheduler.AcceleratedScheduler.__init__",
        schedules.warn_about_step_counts,
        "A script that multiplies its steps by the world size would stretch its schedule.",
    ),
    Patch(
        "torch.optim.lr_scheduler:LRScheduler.__init__",
        schedules.count_steps_by_replica,
        "A script that multiplies its steps by num_processes would stretch its schedule.",
        with_overrides=True,
    ),
    Patch(
        "accelerate.utils.deepspeed:DummyScheduler.__init__",  # without DeepSpeed, accelerate does not import it
        schedules.count_steps_by_replica,
        "It holds the steps of the scheduler in DeepSpeed's config.",
    ),
    Patch(
        "accelerate:Accelerator.backward",
        rank_counts.end_at_the_first_backward,
        "Once training runs, num_processes is a plain int again.",
    ),
    Patch(
        "omegaconf.nodes:ValueNode.validate_and_convert",
        rank_counts.store_a_plain_int,
        "OmegaConf, and so Hydra, refuses a subclass of int, which num_processes is until then.",
    ),
    # Inside `without_cp()`, a ring counts as one process.
    Patch(
        "accelerate:ParallelismConfig.cp_enabled",
        replicas.cp_enabled,
        "Turns off torch's context parallelism, and the refusals that protect it.",
    ),
    Patch(
        "accelerate:Accelerator.parallelism_config",
        replicas.parallelism_config,
        "Trainer divides token counts by its cp_size.",
    ),
    Patch(
        "accelerate:Accelerator.num_processes",
        replicas.num_processes,
        "Trainers scale the loss by it.",
    ),
    Patch(
        "accelerate:Accelerator.process_index",
        replicas.process_index,
        "Trainers find their own part of a gathered tensor by it.",
    ),
    Patch(
        "accelerate:utils.random.AcceleratorState",
        replicas.state_for_seeds,
        "`set_seed` can give every process a seed of its own, and a ring needs one.",
    ),
    Patch(
        "accelerate:utils.operations._gpu_gather",
        replicas.gather,
        "Every gather of tensors ends here, and must hold each ring's value once.",
        parameters=("tensor",),
    ),
    Patch(
        "accelerate:utils.operations._gpu_gather_object",
        replicas.gather_object,
        "Every gather of objects ends here, and must hold each ring's value once.",
    ),
    Patch(
        "accelerate:Accelerator.pad_across_processes",
        replicas.pad_across_processes,
        "It would copy sharded logits into a whole tensor.",
        parameters=("tensor", "dim", "pad_index", "pad_first"),
    ),
    Patch(
        "accelerate:Accelerator.reduce",
        replicas.reduce,
        "A sum must count each ring once.",
        parameters=("tensor", "reduction"),
    ),
    Patch(
        "accelerate:Accelerator.gather_for_metrics",
        call_without_cp,
        "Metrics must count each sample once, also in a user's own loop.",
    ),
]
