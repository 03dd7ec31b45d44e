"""Clipping by the norm of the full model's gradient, wherever its parts are."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ringspan.comm import timeouts
from ringspan.comm.failures import rank_and_world
from ringspan.nn.weights import ModelPart, local_part


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients of a model or pipeline down to a 2-norm of `max_norm`, in place.

    Every rank must call it, once the gradients have been averaged.

    Args:
        model: A plain or parallelized model, or a pipeline.
        max_norm: The largest norm to let through. `float("inf")` only measures it.

    Returns:
        The norm of the full model's gradient before clipping: a scalar, the same on every rank.

    Raises:
        ValueError: `max_norm` is not above 0.
    """
    if not max_norm > 0:
        raise ValueError(f'max_norm must be above 0, not {max_norm}. To only measure the norm, pass float("inf").')
    stages, tied = (model.stages, set(model.tied)) if isinstance(model, ModelPart) else (1, set())
    ranks_per_stage = rank_and_world()[1] // stages
    # A forward leaves some of FSDP's weights gathered. The state has the shards, which hold the gradients.
    weights = dict.fromkeys(x for x in model.state_dict(keep_vars=True).values() if isinstance(x, nn.Parameter))
    by_copies: dict[int, list[Tensor]] = defaultdict(list)
    for weight in weights:
        if weight.grad is not None:
            copies = ranks_per_stage // _count_shards(weight.grad) * (2 if weight in tied else 1)
            by_copies[copies].append(local_part(weight.grad))

    square = torch.zeros((), device=next(iter(weights)).device)
    for copies, parts in by_copies.items():
        norms = torch._foreach_norm(parts, 2, dtype=torch.promote_types(parts[0].dtype, torch.float32))
        square += torch.stack(norms).square().sum() / copies
    if dist.is_initialized():
        timeouts.all_reduce(square, "to sum the gradient's norm")
    norm = square.sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for parts in by_copies.values():
        torch._foreach_mul_(parts, scale)
    return norm


def _count_shards(grad: Tensor) -> int:
    if not isinstance(grad, DTensor):
        return 1
    axes = zip(grad.device_mesh.shape, grad.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())
