"""A Trainer on a ring. Its methods are wrapped on the object, so those of subclasses are covered too."""

import math
import sys
from dataclasses import replace
from typing import Any

import torch

from ringspan import remedies
from ringspan.nn.intercept import swapped
from ringspan_patches.integrations.accelerate.replicas import (
    StateWithoutCp,
    current_ring,
    current_ring_or_pool,
    without_cp,
)
from ringspan_patches.integrations.patching import Function, unsupported_version
from ringspan_patches.integrations.ring import Ring
from ringspan_patches.integrations.trainer.costs import CostLog
from ringspan_patches.integrations.trainer.retry import ready_to_retry

# All that counts tokens, scales the loss or gathers results. Saving and loading see the true ranks.
COUNTING_METHODS = (
    "training_step",
    "evaluation_loop",
    "prediction_step",
    "get_batch_samples",
    "_track_num_input_tokens",
)


def put_on_the_ring(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    plain(trainer, *args, **kwargs)
    if (ring := current_ring_or_pool()) is None:
        return
    remedies.started(replace(remedies.start(), framework="trainer"))
    ring.attach(trainer.model)
    if isinstance(ring, Ring):
        for name in COUNTING_METHODS:
            setattr(trainer, name, without_cp()(getattr(trainer, name)))
        _check_counting(trainer, ring)
    if trainer.args.auto_find_batch_size:
        trainer.training_step = ready_to_retry(trainer)(trainer.training_step)
    CostLog(trainer)


def _check_counting(trainer: Any, ring: Ring) -> None:
    """Refuse a Trainer that counts targets in an unknown way under cp: it would scale the loss wrongly."""
    from transformers import Trainer

    with without_cp():
        batch = {"labels": torch.tensor([[-100, *range(12)]])}
        _, count = Trainer.get_batch_samples(trainer, iter([batch]), 1, ring.device)
    replicas = ring.dp if trainer.args.average_tokens_across_devices else 1
    if ring.tp == 1 and count is not None and count != 12 * replicas:
        raise unsupported_version("transformers", "Trainer's way of counting targets")


def seed_and_sample_by_replica(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (ring := current_ring()) is None:
        return plain(trainer, *args, **kwargs)
    state = StateWithoutCp(trainer.args.distributed_state, ring)
    with without_cp(), swapped(trainer.args, "distributed_state", state):
        return plain(trainer, *args, **kwargs)


def count_evaluation_steps(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Count steps per second by replica. `without_cp()` cannot do that here: callbacks need the true ranks."""
    if (ring := current_ring()) is None:
        return plain(trainer, *args, **kwargs)
    module: Any = sys.modules["transformers.trainer"]
    speed_metrics = module.speed_metrics

    def by_replica(split: str, start_time: float, **counts: Any) -> dict[str, float]:
        if "num_steps" in counts:
            counts["num_steps"] = math.ceil(counts["num_samples"] / (trainer.args.eval_batch_size * ring.peers.size))
        return speed_metrics(split, start_time, **counts)

    with swapped(module, "speed_metrics", by_replica):
        return plain(trainer, *args, **kwargs)


def count_work_once(plain: Function, trainer: Any) -> None:
    if ring := current_ring():
        trainer.current_flos /= ring.cp
    plain(trainer)
