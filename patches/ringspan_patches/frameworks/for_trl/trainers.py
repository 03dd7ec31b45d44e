"""The tiled head that TRL's trainers share, and GRPO's own batches.

In GRPO every rank generates, outside the ring, and all go on with the first rank's completions.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from ringspan_patches.frameworks.for_accelerate.replicas import current_ring
from ringspan_patches.frameworks.patching import Function


def add_local_head(plain: Function, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Reference models come through here too, before their first forward."""
    if (ring := current_ring()) is None:
        return plain(model, *args, **kwargs)
    from ringspan_patches.frameworks.for_trl.fused_head import add_head_for_local_tokens

    ring.attach(model)
    add_head_for_local_tokens(model, partial(plain, model, *args, **kwargs))


def seed_by_replica(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    from transformers import set_seed

    plain(trainer, *args, **kwargs)
    if ring := current_ring():
        set_seed(trainer.args.seed + ring.peers.rank)


def follow_the_first_rank(plain: Function, *args: Any, **kwargs: Any) -> Any:
    """Equal seeds are not enough: kernels, tools and judges may answer differently each time."""
    result = plain(*args, **kwargs)
    if ring := current_ring():
        result, generator = ring.first_ranks((result, torch.get_rng_state()))
        torch.set_rng_state(generator)  # it shuffles the completions into micro-batches
    return result
