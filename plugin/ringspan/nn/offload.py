"""Keeping a checkpointed forward's hidden states in host memory until the backward."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ringspan.attention.cache import to_host


def offloading(tokens: int) -> AbstractContextManager[None]:
    """Whatever does the checkpointing, it keeps each layer's input, [1, tokens, width], as a saved tensor."""

    def pack(saved: Tensor) -> tuple[Tensor, torch.device]:
        return to_host(saved) if saved.shape[:2] == (1, tokens) else saved.detach(), saved.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        saved, device = packed
        return saved.to(device, non_blocking=True)

    return saved_tensors_hooks(pack, unpack)
