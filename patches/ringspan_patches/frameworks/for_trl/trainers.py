"""GRPO makes its own batches. Every rank generates, outside the ring, and all go on with the first rank's."""

from typing import Any

import torch
from transformers import set_seed
from trl.trainer.grpo_trainer import GRPOTrainer

from ringspan_patches.frameworks.for_accelerate.replicas import current_ring
from ringspan_patches.frameworks.patching import Function, around


@around(GRPOTrainer, "__init__")
def _seed_by_replica(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    plain(trainer, *args, **kwargs)
    if ring := current_ring():
        set_seed(trainer.args.seed + ring.peers.rank)


@around(GRPOTrainer, "_generate")
@around(GRPOTrainer, "_calculate_rewards")
def _follow_the_first_rank(plain: Function, *args: Any, **kwargs: Any) -> Any:
    """Equal seeds are not enough: kernels, tools and judges may answer differently each time."""
    result = plain(*args, **kwargs)
    if ring := current_ring():
        result, generator = ring.first_ranks((result, torch.get_rng_state()))
        torch.set_rng_state(generator)  # it shuffles the completions into micro-batches
    return result
