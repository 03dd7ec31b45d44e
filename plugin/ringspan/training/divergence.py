"""Stopping a run that has diverged, before it saves anything."""

import math

import torch
from torch import Tensor, nn

from ringspan.comm.failures import gather_objects
from ringspan.comm.timeouts import prompt_group
from ringspan.nn.weights import local_part


def require_finite(model: nn.Module, step: int, **numbers: Tensor | float) -> None:
    """Raise on every rank if any holds a weight or a number that is NaN or infinite. Every rank must call it.

    Call it after the optimizer's step: an update can overflow although the loss and the gradient were finite.

    Args:
        model: The model or pipeline, sharded in any way. Only its trainable weights are read.
        step: The step's number, for the message.
        **numbers: Scalars to check too, by name, such as `loss=loss`.

    Raises:
        ValueError: Something is not finite. The message names the first such number, or else the first weight.
    """
    found = [
        f"the {name.replace('_', ' ')} is {value}"
        for name, number in numbers.items()
        if not math.isfinite(value := local_part(number).item() if isinstance(number, Tensor) else number)
    ]
    found += [f"{name} is not finite" for name in _weights_not_finite(model)]
    for finding in gather_objects(found[0] if found else None, prompt_group()):
        if finding:
            raise ValueError(
                f"The training has diverged: at step {step}, {finding}. These weights are not saved. "
                "Lower the learning rate, or check the data."
            )


def _weights_not_finite(model: nn.Module) -> list[str]:
    trainable = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    # ZeRO-3 keeps a rank's shard in `ds_tensor`, and leaves the weight itself empty.
    shards = {name: local_part(getattr(weight, "ds_tensor", weight)) for name, weight in trainable}
    # A NaN spreads to both extremes. They take no memory, and the host waits for the device only once.
    extremes = {name: torch.stack(shard.aminmax()) for name, shard in shards.items() if shard.numel()}
    if not extremes:
        return []
    device = next(iter(extremes.values())).device
    are_finite = torch.stack([pair.to(device) for pair in extremes.values()]).isfinite().all(1).tolist()
    return [name for name, is_finite in zip(extremes, are_finite, strict=True) if not is_finite]
