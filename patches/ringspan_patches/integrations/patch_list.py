"""Everything that `enable` changes in other libraries.

The wrappers' modules import those libraries only inside functions, so reading this list loads none of them.
"""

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
from ringspan_patches.integrations.deepspeed import engine
from ringspan_patches.integrations.patching import Patch
from ringspan_patches.integrations.trainer import arguments, outputs, trainer
from ringspan_patches.integrations.trl import distillation, generation, groups, vllm
from ringspan_patches.integrations.trl import trainers as trl_trainers

PATCHES = [
    # accelerate: making an Accelerator starts the ring.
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
    # accelerate: preparing models, loaders and schedulers.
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
    # accelerate: inside `without_cp()`, a ring counts as one process.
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
    # DeepSpeed. Its classes are patched, so it does not matter how `initialize` was imported.
    Patch(
        "deepspeed:DeepSpeedEngine.__init__",
        engine.start_if_asked,
        "Reads the size, starts the ring and puts the model on it.",
        parameters=("model", "mpu", "config", "mesh_device"),
        reads_the_flag=True,
    ),
    Patch(
        "deepspeed:DeepSpeedConfig._configure_train_batch_size",
        engine.count_real_samples,
        "train_batch_size counts a ring's batch once, in `zero.Init` too.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.set_train_batch_size",
        engine.resize_by_replica,
        "It divides the new size by the number of replicas.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.set_train_micro_batch_size",
        engine.resize_by_replica,
        "It multiplies the new size by the number of replicas.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.deepspeed_io",
        engine.load_by_replica,
        "Samples are shared out among rings, not ranks.",
    ),
    Patch(
        "deepspeed:runtime.dataloader.DeepSpeedDataLoader.__iter__",
        engine.share_batches,
        "The ranks of a ring need the same batch, however random the loader is.",
    ),
    # Trainer
    Patch(
        "transformers.training_args:TrainingArguments.__post_init__",
        arguments.read_the_size,
        "The arguments may never reach a Trainer, and `zero.Init` reads a copy of their config, which needs the size.",
    ),
    Patch(
        "transformers.training_args:TrainingArguments.world_size",
        arguments.world_size,
        "Batch sizes are worked out from it before there is an Accelerator.",
    ),
    Patch(
        "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process",
        call_without_cp,
        "An 'auto' train_batch_size counts a ring's batch once.",
    ),
    Patch(
        "transformers.trainer:Trainer.__init__",
        trainer.put_on_the_ring,
        "Puts the model on the ring, and runs the methods that count inside `without_cp()`.",
        needs=tuple(f"Trainer.{name}" for name in trainer.COUNTING_METHODS),
    ),
    Patch(
        "transformers.trainer:Trainer._get_dataloader",
        trainer.seed_and_sample_by_replica,
        "Samplers and the seeds of loader workers go by the number of the process.",
    ),
    Patch(
        "transformers.trainer:Trainer.prediction_step",
        outputs.evaluate_without_whole_logits,
        "An evaluation that wants only the loss, or reduces the logits at once, need not build whole ones.",
        parameters=("model", "inputs", "prediction_loss_only"),
    ),
    Patch(
        "transformers.trainer:Trainer.compute_loss",
        outputs.compute_loss_on_sharded_outputs,
        "Label smoothing and compute_loss_func need no whole logits.",
        parameters=("model", "inputs", "return_outputs"),
    ),
    Patch(
        "transformers.trainer:Trainer.evaluation_loop",
        outputs.preprocess_sharded_logits,
        "If preprocess_logits_for_metrics fails on sharded logits, all ranks of the ring must raise.",
    ),
    *(
        Patch(
            f"transformers.trainer:Trainer.{name}",
            trainer.count_evaluation_steps,
            "It works out its steps per second as if every rank had a batch of its own.",
            needs=("speed_metrics",),
        )
        for name in ("evaluate", "predict")
    ),
    Patch(
        "transformers.trainer:Trainer.store_flos",
        trainer.count_work_once,
        "Every rank of a ring counts the FLOPs of the whole batch.",
    ),
    # TRL
    Patch(
        "trl.trainer.utils:add_fused_lm_head",
        trl_trainers.add_local_head,
        "TRL's tiled head must run on each rank's own tokens.",
        parameters=("model",),
        with_aliases=True,
    ),
    Patch(
        "trl.trainer.base_config:_BaseConfig.__post_init__",
        call_without_cp,
        "Configs size batches by the number of processes, and refuse torch's context parallelism.",
        with_overrides=True,
    ),
    Patch(
        "trl.trainer.base_trainer:_BaseTrainer.__init__",
        trl_trainers.set_up_by_replica,
        "Trainers choose seeds and sizes by the process, and refuse packing under torch's context parallelism.",
        with_overrides=True,
    ),
    Patch(
        "trl.models.utils:_ForwardRedirection.__call__",
        trl_trainers.redirect_past_the_ring,
        "It passes a trainer's own arguments through the model's forward, where they would be read as a batch.",
        parameters=("wrapper_module", "original_module", "method"),
    ),
    Patch(
        "trl.models.utils:_unwrap_model_for_generation",
        generation.unwrap_for_the_ring,
        "A ring prefills a prompt once, and shares its K/V cache out.",
        parameters=("model",),
    ),
    Patch(
        "trl.generation.vllm_generation:VLLMGeneration._init_vllm",
        vllm.start_on_every_rank,
        "A colocated engine needs the true ranks.",
    ),
    Patch(
        "trl.generation.vllm_generation:VLLMGeneration.generate",
        vllm.share_out_prompts,
        "The colocated engines of a ring would all answer the same prompts.",
        parameters=("prompts", "images"),
    ),
    *(
        Patch(
            f"trl.trainer.{module}:{name}.__init__",
            groups.keep_groups_together,
            "It shuffles a prompt's completions over micro-batches, where they cannot share the prompt.",
            needs=tuple(f"{name}.{method}" for method in (*groups.LOSS_METHODS, "_generate", "_calculate_rewards")),
        )
        for module, name in (("grpo_trainer", "GRPOTrainer"), ("rloo_trainer", "RLOOTrainer"))
    ),
    Patch(
        "trl.trainer.distillation_trainer:DistillationTrainer._get_last_hidden_state",
        distillation.keep_hidden_states_sharded,
        "No rank needs the whole rows' hidden states.",
        parameters=("unwrapped_model", "input_ids"),
        needs=tuple(f"DistillationTrainer.{name}" for name in ("_compute_loss", "_generate", *generation.TURN_METHODS)),
    ),
    Patch(
        "trl.trainer.distillation_trainer:_chunked_divergence_loss",
        distillation.score_a_share_of_the_tokens,
        "Every rank would build both models' logits for all completions.",
        parameters=distillation.LOSS_PARAMETERS,
    ),
]
