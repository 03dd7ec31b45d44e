"""What `enable` changes in TRL."""

from ringspan_patches.integrations.accelerate.prepare import slicing_quietly
from ringspan_patches.integrations.accelerate.replicas import call_without_cp
from ringspan_patches.integrations.patching import Patch
from ringspan_patches.integrations.trl import distillation, generation, groups, trainers, vllm

PATCHES = [
    Patch(
        "trl.trainer.utils:add_fused_lm_head",
        trainers.add_local_head,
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
        trainers.set_up_by_replica,
        "Trainers choose seeds and sizes by the process, and refuse packing under torch's context parallelism.",
        with_overrides=True,
    ),
    Patch(
        "trl.models.utils:_ForwardRedirection.__call__",
        trainers.redirect_past_the_ring,
        "It passes a trainer's own arguments through the model's forward, where they would be read as a batch.",
        parameters=("wrapper_module", "original_module", "method"),
    ),
    Patch(
        "trl.models.utils:prepare_fsdp",
        slicing_quietly()(lambda plain, *args, **kwargs: plain(*args, **kwargs)),
        "It slices a ring's mesh for the reference model, as accelerate does.",
        with_aliases=True,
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
        "No rank needs the full sequences' hidden states.",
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
