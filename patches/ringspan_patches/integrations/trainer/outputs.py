"""Telling the model when only Trainer will read its outputs, so that they may stay sharded.

Trainer hands them to two functions of the user's, which may have been written for plain tensors. One that turns out
to need those runs again on whole outputs, and gets whole ones from then on.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan import remedies
from ringspan.comm.agreement import RanksDiverged
from ringspan.errors import PerformanceWarning, RingError
from ringspan.nn.intercept import swapped
from ringspan.sharded import ShardedTensor, all_plain, unwrap, wrap
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function


def compute_loss_on_sharded_outputs(
    plain: Function, trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """Outputs that are returned may reach a subclass, which may read them on one rank alone."""
    reading = nullcontext() if return_outputs else _read_by_the_trainer(trainer)
    with reading, _with_a_second_try(trainer, "compute_loss_func"):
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


def preprocess_sharded_logits(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with _with_a_second_try(trainer, "preprocess_logits_for_metrics"):
        return plain(trainer, *args, **kwargs)


def _model_on_ring(trainer: Any) -> Any:
    """If it is left to ringspan whether its outputs are sharded."""
    on_ring = getattr(trainer.model, "_ringspan", None) if current_ring() else None
    return on_ring if on_ring and on_ring.options.outputs == "auto" else None


def _read_by_the_trainer(trainer: Any) -> AbstractContextManager[None]:
    on_ring = _model_on_ring(trainer)
    return on_ring.called_with(takes_sharded_outputs=True) if on_ring else nullcontext()


def _with_a_second_try(trainer: Any, name: str) -> AbstractContextManager[None]:
    on_ring, function = _model_on_ring(trainer), getattr(trainer, name)
    return (
        swapped(trainer, name, partial(_try_sharded, on_ring, name, function))
        if on_ring and function
        else nullcontext()
    )


def _try_sharded(on_ring: Any, name: str, function: Function, *args: Any, **kwargs: Any) -> Any:
    ring = next((x.form.spread.ring for x in tree_leaves(args) if isinstance(x, ShardedTensor)), None)
    if ring is None:
        return function(*args, **kwargs)
    try:
        result = function(*tree_map_only(torch.Tensor, _copy, args), **kwargs)
        ring.meet("the end of", name)
        return result
    except RanksDiverged:
        cause = "reads them on some ranks only"
    except (RingError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # such as a kernel's. If the function itself is at fault, it raises again below.
        cause = f"raised {type(error).__name__} on them"
        with suppress(RanksDiverged):  # which takes along the ranks that did not fail
            ring.meet("a failure in", name)
    result = function(*all_plain(args), **kwargs)
    on_ring.trainer_needs_whole_outputs = True
    warnings.warn(
        f"{name} was given sharded outputs, but {cause}. It has run again on whole ones, which every rank builds from "
        f"now on. {remedies.option('outputs', 'whole')} avoids the first try.",
        PerformanceWarning,
        stacklevel=1,
    )
    return result


def _copy(x: torch.Tensor) -> torch.Tensor:
    """The first try may edit its arguments in place. A sharded copy takes no memory until it is edited."""
    return wrap(unwrap(x), x.form, x.stride()) if isinstance(x, ShardedTensor) else x.clone()
