"""Telling the model when only Trainer will read its outputs, so that they may stay sharded.

Trainer hands them to two functions of the user's, `compute_loss_func` and `preprocess_logits_for_metrics`. Each call
runs once. If it fails on any rank of the ring, all ranks raise.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ringspan import remedies
from ringspan.comm.agreement import finish_together
from ringspan.errors import RingError, UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.sharded import ShardedTensor
from ringspan_patches.integrations.accelerate.replicas import current_ring_or_pool
from ringspan_patches.integrations.patching import Function


def compute_loss_on_sharded_outputs(
    plain: Function, trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `Trainer.compute_loss`. Outputs that it returns are not sharded: a subclass may read them on one rank."""
    reading = nullcontext() if return_outputs else _read_by_the_trainer(trainer)
    with reading, _failing_on_all_ranks(trainer, "compute_loss_func"):
        return plain(trainer, model, inputs, return_outputs, *args, **kwargs)


def evaluate_without_whole_logits(
    plain: Function, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    from transformers import Trainer

    def is_stock(*methods: str) -> bool:
        return all(getattr(type(trainer), name) is getattr(Trainer, name) for name in methods)

    # Only the model itself is sure to get the keyword.
    if (
        current_ring_or_pool()
        and prediction_loss_only
        and is_stock("compute_loss")
        and hasattr(trainer.model, "_ringspan")
    ):
        inputs = {**inputs, "output_logits": False}
    is_reduced = trainer.preprocess_logits_for_metrics is not None and is_stock("prediction_step", "evaluation_loop")
    stays_inside = (
        is_stock("compute_loss") and "compute_loss" not in vars(trainer) and (prediction_loss_only or is_reduced)
    )
    with _read_by_the_trainer(trainer) if stays_inside else nullcontext():
        return plain(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


def preprocess_sharded_logits(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with _failing_on_all_ranks(trainer, "preprocess_logits_for_metrics"):
        return plain(trainer, *args, **kwargs)


def _model_on_ring(trainer: Any) -> Any:
    """The model's ring state if `outputs` is "auto", and None otherwise."""
    on_ring = getattr(trainer.model, "_ringspan", None) or vars(trainer.model).get("_ringspan_module")
    on_ring = on_ring if current_ring_or_pool() else None
    return on_ring if on_ring and on_ring.options.outputs == "auto" else None


def _read_by_the_trainer(trainer: Any) -> AbstractContextManager[None]:
    on_ring = _model_on_ring(trainer)
    return on_ring.called_with(takes_sharded_outputs=True) if on_ring else nullcontext()


def _failing_on_all_ranks(trainer: Any, name: str) -> AbstractContextManager[None]:
    if _model_on_ring(trainer) and (function := getattr(trainer, name)):
        return swapped(trainer, name, partial(_call_on_sharded_outputs, name, function))
    return nullcontext()


def _call_on_sharded_outputs(name: str, function: Function, *args: Any, **kwargs: Any) -> Any:
    ring = next((x.form.spread.ring for x in tree_leaves(args) if isinstance(x, ShardedTensor)), None)
    if ring is None:
        return function(*args, **kwargs)
    remedy = (
        f"{name} was given sharded tensors. If it hands them to a kernel that reads raw memory, or reads them on "
        f"some ranks only, set {remedies.option('outputs', 'whole')}."
    )
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        with suppress(RingError):  # a rank that has stopped answering must not hide this error
            finish_together(name, True, ring.transport, ring.device)
        if type(error) in (RingError, UnsupportedError):
            raise type(error)(f"{remedy} {error}") from error
        if not isinstance(error, torch.OutOfMemoryError):  # gathered outputs would take more memory
            error.add_note(remedy)
        raise
    if finish_together(name, False, ring.transport, ring.device):
        raise RingError(f"{name} failed on another rank of the ring, whose traceback has the cause. {remedy}")
    return result
