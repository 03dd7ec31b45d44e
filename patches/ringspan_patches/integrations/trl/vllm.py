"""vLLM in colocate mode, where every rank has an engine, or a part of one.

Server mode needs nothing here. A trainer gathers one copy of each ring's prompts, its main process asks the server, and
each rank picks the answers by the number of its ring.
"""

from itertools import chain
from typing import Any

import torch.distributed as dist

from ringspan_patches.integrations.accelerate.processes import by_ranks
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function
from ringspan_patches.integrations.trl.generation import ranks_are_in_step


def start_on_every_rank(plain: Function, generation: Any) -> None:
    with by_ranks():
        plain(generation)


def share_out_prompts(
    plain: Function, generation: Any, prompts: list[Any], images: list[Any] | None, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    """Each rank answers a run of the ring's prompts, so that a group mostly stays with one engine's prefix cache."""
    ring = current_ring()
    if ring is None or generation.mode != "colocate" or not ranks_are_in_step():
        return plain(generation, prompts, images, *args, **kwargs)
    rank = ring.transport.rank
    mine = slice(len(prompts) * rank // ring.cp, len(prompts) * (rank + 1) // ring.cp)
    answers = plain(generation, prompts[mine], images and images[mine], *args, **kwargs)
    of_each_rank: list[Any] = [None] * ring.cp
    dist.all_gather_object(of_each_rank, answers, ring.transport.group)
    # A field that was not asked for, such as the log-probabilities, is None.
    return tuple(None if None in parts else list(chain(*parts)) for parts in zip(*of_each_rank, strict=True))
