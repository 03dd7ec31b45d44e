"""Telling the model when Trainer's own code is all that will read its outputs, so that they may stay sharded."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ringspan.nn.intercept import swapped
from ringspan_patches.frameworks.for_accelerate.replicas import current_ring
from ringspan_patches.frameworks.patching import Function


def compute_loss_on_sharded_outputs(
    plain: Function, trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """Outputs that are returned may reach a subclass, which may read them on one rank alone."""
    with nullcontext() if return_outputs else _read_by_the_trainer(trainer):
        return plain(trainer, model, inputs, return_outputs, *args, **kwargs)


def evaluate_without_whole_logits(
    plain: Function, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    from transformers import Trainer

    def is_stock(*methods: str) -> bool:
        return all(getattr(type(trainer), name) is getattr(Trainer, name) for name in methods)

    # Only the model itself is sure to get the keyword.
    if current_ring() and prediction_loss_only and is_stock("compute_loss") and hasattr(trainer.model, "_ringspan"):
        inputs = {**inputs, "output_logits": False}
    is_reduced = trainer.preprocess_logits_for_metrics is not None and is_stock("prediction_step", "evaluation_loop")
    stays_inside = (
        is_stock("compute_loss") and "compute_loss" not in vars(trainer) and (prediction_loss_only or is_reduced)
    )
    with _read_by_the_trainer(trainer) if stays_inside else nullcontext():
        return plain(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


def _read_by_the_trainer(trainer: Any) -> AbstractContextManager[None]:
    on_ring = getattr(trainer.model, "_ringspan", None) if current_ring() else None
    return swapped(on_ring, "only_a_trainer_reads", True) if on_ring else nullcontext()
