"""Handling weights that may be tied to each other, or sharded over ranks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class ModelPart(nn.Module):
    """One of `stages` parts of a model. Another part holds a copy of each weight in `tied`."""

    def __init__(self, model: nn.Module, stages: int) -> None:
        super().__init__()
        self.model: Any = model
        self.stages = stages
        self.tied: tuple[nn.Parameter, ...] = ()


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole_tensor(tensor: Tensor) -> Tensor:
    """The full, detached value of a tensor that may be a DTensor. All ranks that share it must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def holders(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """For each weight, the modules that hold it and their names for it. A tied weight has several."""
    found = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            found[weight].append((module, name))
    return found


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    """Around code that replaces weights one module at a time, and so would untie them."""
    before = holders(model)
    yield
    for old, places in before.items():
        new = next((weight for module, name in places if (weight := getattr(module, name)) is not old), old)
        for module, name in places:
            setattr(module, name, new.requires_grad_(old.requires_grad))


def equalize_weights(model: nn.Module, copies: DeviceMesh) -> None:
    """Give all copies the first one's weights. Unseeded ranks draw different adapters and new heads."""
    with torch.no_grad():
        for weight in model.parameters() if copies.size() > 1 else ():
            dist.broadcast(local_part(weight), group=copies.get_group(), group_src=0)
