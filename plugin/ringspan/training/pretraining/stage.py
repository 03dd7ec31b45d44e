"""One stage of a curriculum, as the training loop sees it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForCausalLM, get_scheduler

from ringspan.comm.failures import fail_on_all_ranks
from ringspan.training.checkpoints.store import Checkpoints
from ringspan.training.divergence import require_finite
from ringspan.training.monitoring.progress import Progress
from ringspan.training.preemption import Preemption
from ringspan.training.pretraining.console import say
from ringspan.training.pretraining.exporting import export
from ringspan.training.pretraining.output import OwnedCheckpoints, RunOutput
from ringspan.training.pretraining.settings import PretrainSettings
from ringspan.training.pretraining.validation import validation_losses
from ringspan.training.tokens.stream import PackedStream
from ringspan_patches.attach import enable_activation_checkpointing
from ringspan_patches.parallel.loading import load_generation_config
from ringspan_patches.parallel.pipeline.step import Pipeline, pipeline


@dataclass
class Stage:
    """A phase with one sequence length, RoPE, mesh and data mix, from a `Curriculum`. Every rank makes every call.

    Attributes:
        settings: Those that hold for this stage.
        config: The model's config, with this stage's RoPE and length.
        mesh: This stage's device mesh.
        steps: The numbers of the steps that are left to do. They count on through all stages.
        stream: The training sequences. It is None if there is no step to do.
        keywords: What to add to each batch. It turns a router's auxiliary loss on or off.
        record: What to store in each checkpoint.
        is_last: Whether the run ends with this stage, and exports its model.
    """

    settings: PretrainSettings
    config: Any
    mesh: DeviceMesh
    steps: range
    stream: PackedStream | None
    keywords: dict[str, bool]
    record: dict[str, Any]
    is_last: bool
    _output: RunOutput
    _is_verified: bool  # the checksums of the checkpoint to start from have just been compared
    _has_begun: bool  # the checkpoint to start from is this stage's own
    _reads_on: bool  # that checkpoint's place in the data is a place in this stream
    _validation: PackedStream | None
    _tokenizer: Any
    _export_dtype: torch.dtype
    _weight_meshes: list[DeviceMesh] = field(default_factory=list)

    def make_model(self) -> Pipeline:
        """The stage's model on its mesh, with random weights or those of `model`. `restore` brings the checkpoint's."""
        run = self.settings
        torch.manual_seed(run.seed + self.mesh.get_local_rank("dp"))  # for dropout; the weights follow rank 0's seed
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        if run.recompute:
            enable_activation_checkpointing(model)
        return pipeline(
            model,
            self.mesh,
            run.microbatches,
            replicas=run.replicas,
            compute_dtype=torch.bfloat16 if run.bf16 else None,
            weights=None if run.from_scratch else run.model,
            **run.options,
        )

    def make_optimizer(self, pipe: Pipeline) -> tuple[Optimizer, LambdaLR]:
        """AdamW with weight decay on the matrices, and a linear warm-up into a cosine decay."""
        run = self.settings
        groups = [
            {"params": [weight for weight in pipe.parameters() if weight.ndim > 1], "weight_decay": run.weight_decay},
            {"params": [weight for weight in pipe.parameters() if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, run.lr, betas=(0.9, 0.95), fused=True)
        decay = {"min_lr_rate": run.final_lr_share}
        return optimizer, get_scheduler("cosine_with_min_lr", optimizer, run.warmup_steps, run.steps, decay)

    def next_batch(self) -> dict[str, Any]:
        """This replica's sequences for the next step, with `keywords`."""
        assert self.stream is not None
        return next(self.stream) | self.keywords

    def restore(self, pipe: Pipeline, optimizer: Optimizer, schedule: LambdaLR) -> Checkpoints:
        """Go on from the newest checkpoint, if there is one: this stage's, or the last of the stage before.

        A new stage keeps the weights and the optimizer's moments, and begins a new learning-rate schedule.

        Args:
            pipe: The model, made from `config` on `mesh`.
            optimizer: Its optimizer, made with this stage's settings. They hold, and not those that are stored.
            schedule: The learning-rate scheduler for this stage's steps.

        Returns:
            The run's checkpoints, to save to.

        Raises:
            CheckpointError: The checkpoint is damaged, or does not fit the model or the data.
        """
        folder, done = self._output.checkpoints, self.steps.start - 1
        # In a fixed order, because all ranks must end the groups in the same one.
        self._weight_meshes = list(dict.fromkeys(weight.device_mesh for weight in pipe.parameters()))  # type: ignore[attr-defined]
        if done and self.stream is None:
            Checkpoints(folder, pipe).load(done, verified=self._is_verified)
        elif done:
            own = [{name: group[name] for name in ("initial_lr", "weight_decay")} for group in optimizer.param_groups]
            others: dict[str, Any] = {"data": self.stream} if self._reads_on else {}
            others |= {"schedule": schedule} if self._has_begun else {}
            Checkpoints(folder, pipe, optimizer, **others).load(done, verified=self._is_verified)
            _set_rates(schedule, own)
        if self.stream is not None:
            say(self.stream.describe())
        saved = {"keep": self.settings.keep, "schedule": schedule, "data": self.stream}
        return OwnedCheckpoints(self._output, pipe, optimizer, **saved)

    def validate(self, pipe: Pipeline, progress: Progress, step: int, preemption: Preemption | None = None) -> None:
        """Report the loss on all of the validation data, and by position.

        Args:
            pipe: The model. It is left in training mode.
            progress: Where the losses are logged.
            step: The number of the last training step.
            preemption: Once it is requested, the validation is given up, so that there is time left to save.

        Raises:
            ValueError: The loss is not finite, or the data has no target.
        """
        assert self._validation is not None
        losses = validation_losses(pipe, self._validation, self.mesh, preemption)
        if losses is None:
            say(f"A signal has cut the validation of step {step} short. evaluate_only=true does it again.")
            return
        by_position = {f"validation_loss_by_position/{span}": loss for span, loss in losses.by_position.items()}
        progress.validation(step, losses.mean, **by_position)
        say("  by position  " + "  ".join(f"{span}: {loss:.4f}" for span, loss in losses.by_position.items()))
        require_finite(pipe, step, validation_loss=losses.mean)

    def export(self, pipe: Pipeline) -> None:
        """Write the model and its tokenizer to `output`/model. An earlier export there is renamed, and kept.

        Args:
            pipe: The model, once the checkpoint of the stage's last step is on disk.

        Raises:
            OSError: The files could not be written.
        """
        run = self.settings
        # Loading weights brings it along. With other special tokens, the source's would not fit.
        if run.from_scratch and not any(name.endswith("token_id") for name in run.config):
            with fail_on_all_ranks(OSError):
                load_generation_config(pipe.model, run.model)
        # Or `truncation=True` would go on cutting texts at the source's length.
        self._tokenizer.model_max_length = max(self._tokenizer.model_max_length, run.seq_len)
        export(pipe, self._tokenizer, self._output, self.steps.stop - 1, self._export_dtype)
        self._output.is_finished = True


def _set_rates(schedule: LambdaLR, settings: list[dict[str, float]]) -> None:
    """Replace the learning rates that a checkpoint restored by those of `settings`, at the schedule's step."""
    schedule.base_lrs = [own["initial_lr"] for own in settings]
    for group, own, share in zip(schedule.optimizer.param_groups, settings, schedule.lr_lambdas, strict=True):
        group.update(own, lr=own["initial_lr"] * share(schedule.last_epoch))
