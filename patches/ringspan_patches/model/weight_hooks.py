"""Giving each trainable weight the hook that forms its full gradient where someone looks at it."""

import torch
from torch import nn

from ringspan.comm.host_link import gather_on_host
from ringspan.nn.gradient_hooks import FullGradient
from ringspan_patches.model.on_ring import OnRing
from ringspan_patches.model.survey import Survey

MAY_BE_SKIPPED = "_ringspan_may_be_skipped"  # marks a module that a rank's tokens may not call


def watch_weights(ring: OnRing, survey: Survey) -> list[FullGradient]:
    """In the same order on all ranks."""
    watched = []
    for module, name in survey.trainable if torch.is_grad_enabled() and not ring.keeps_own_batch else ():
        weight = ring.averaging.weight_at(module, name)
        if weight.requires_grad:
            watched.append(
                FullGradient.of(weight)
                or FullGradient(weight, f"{survey.names[module]}.{name}", ring.transport, _obstacle(ring, module))
            )
    return watched


def agree_on_weight_hooks(ring: OnRing, watched: list[FullGradient], anywhere: bool, device: torch.device) -> None:
    """All ranks must join in the all-reduce for a hook, also those without one."""
    counts = [0] * len(watched)
    if anywhere:
        mine = torch.tensor([each.take_over_hooks() for each in watched], dtype=torch.uint8, device="cpu")
        counts = gather_on_host(mine, ring.transport, device).sum(0).tolist()
    for each, count in zip(watched, counts, strict=True):
        each.hooked_ranks = count
        if count and each.obstacle:
            raise each.refuse("A hook", each.obstacle)


def _obstacle(ring: OnRing, module: nn.Module) -> str | None:
    if ring.is_pipeline_stage:
        return "a pipeline computes it in micro-batches"
    if ring.tensor_parallel or ring.options.expert_parallel > 1:
        return "tensor or expert parallelism spreads it over other ranks than the ring's"
    return "some ranks' tokens may skip its module" if MAY_BE_SKIPPED in vars(module) else None
