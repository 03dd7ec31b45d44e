"""`ringspan.training.require_finite`, for transformers' and TRL's trainers."""

from typing import Any

from transformers import TrainerCallback

from ringspan.training.divergence import require_finite


class StopOnDivergence(TrainerCallback):
    """Raises a ValueError on every rank when a step leaves a weight NaN or infinite, before the trainer can save it.

    The loss and the gradient are not checked, because fp16 training overflows them on purpose, and skips that step.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        require_finite(model, state.global_step)
