"""Keeping a checkpointed forward's hidden states in host memory until the backward."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ringspan.comm.host_memory import Offloader, axes_in_memory
from ringspan.sharded import Form, ShardedTensor, unwrap


def offloading(offloader: Offloader, tokens: int) -> AbstractContextManager[None]:
    """Offload the saved tensors of shape [1, tokens, width]: any checkpointing keeps each layer's input so."""

    def pack(saved: Tensor) -> Any:
        if isinstance(saved, ShardedTensor):
            part = unwrap(saved).detach()
            is_hidden_state = saved.ndim >= 3 and len(part) == tokens
            return (saved.form, part.shape, pack(part.reshape(1, tokens, -1))) if is_hidden_state else saved.detach()
        is_hidden_state = saved.ndim >= 3 and saved.shape[:2] == (1, tokens) and saved.shape[-1] > 1
        has_gaps = not saved.permute(axes_in_memory(saved)).is_contiguous()  # a slice, whose base would stay anyway
        if not is_hidden_state or has_gaps:
            return saved.detach()
        return offloader.begin_layer(), offloader.park(saved)

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if isinstance(packed[0], Form):
            form, shape, part = packed
            return ShardedTensor(unpack(part).view(shape), form)
        layer, parked = packed
        saved = parked.fetch()
        offloader.prefetch(layer - 1)
        return saved

    return saved_tensors_hooks(pack, unpack)
