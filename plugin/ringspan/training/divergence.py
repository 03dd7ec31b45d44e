"""Stopping a run that has diverged, before it saves anything."""

import math
from collections.abc import Container, Mapping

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
    # ZeRO-3 keeps a rank's shard in `ds_tensor`, and leaves the weight itself empty.
    weights = {name: getattr(x, "ds_tensor", x) for name, x in model.named_parameters() if x.requires_grad}
    found += [f"{name} is not finite" for name in find_non_finite(weights)]
    for finding in gather_objects(found[0] if found else None, prompt_group()):
        if finding:
            raise ValueError(
                f"The training has diverged: at step {step}, {finding}. These weights are not saved. "
                "Lower the learning rate, or check the data. If it diverges again, resume from an earlier checkpoint."
            )


def find_non_finite(tensors: Mapping[str, Tensor], may_be_infinite: Container[str] = ()) -> list[str]:
    """Return the names of the tensors whose local shard has a NaN, or an infinity unless that is allowed for them.

    A NaN spreads to both the minimum and the maximum. Those take no memory, and one wait for each device.
    """
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        shard = local_part(tensor).detach()
        if shard.is_floating_point() and shard.numel():
            readable = shard if shard.itemsize > 1 else shard.half()  # aminmax has no fp8 kernel
            by_device.setdefault(shard.device, {})[name] = torch.stack(readable.aminmax())
    return [
        name
        for extremes in by_device.values()
        for name, pair in zip(extremes, torch.stack(list(extremes.values())).tolist(), strict=True)
        if any(math.isnan(end) or (math.isinf(end) and name not in may_be_infinite) for end in pair)
    ]
