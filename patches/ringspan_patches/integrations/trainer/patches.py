"""What `enable` changes in transformers' Trainer and its arguments."""

from ringspan_patches.integrations.accelerate.processes import call_by_ranks
from ringspan_patches.integrations.accelerate.replicas import call_without_cp
from ringspan_patches.integrations.patching import Patch
from ringspan_patches.integrations.trainer import arguments, outputs, trainer

PATCHES = [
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
        "transformers.training_args:TrainingArguments.process_index",
        call_by_ranks,
        "Trainer saves and logs by it.",
    ),
    Patch(
        "transformers.trainer:Trainer.get_cp_size",
        arguments.size_in_the_world,
        "Trainer divides the arguments' world_size by it.",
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
        "An evaluation that wants only the loss, or reduces the logits at once, need not build full ones.",
        parameters=("model", "inputs", "prediction_loss_only"),
    ),
    Patch(
        "transformers.trainer:Trainer.compute_loss",
        outputs.compute_loss_on_sharded_outputs,
        "Label smoothing and compute_loss_func need no full logits.",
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
        "Every rank of a ring counts the FLOPs of the full batch.",
    ),
]
