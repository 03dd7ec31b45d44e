"""Keeping a checkpointed forward's hidden states in host memory until the backward."""

from contextlib import AbstractContextManager

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ringspan.comm.host_memory import Offloader, Parked, axes_in_memory


def offloading(offloader: Offloader, tokens: int) -> AbstractContextManager[None]:
    """Whatever does the checkpointing, it keeps each layer's input, [1, tokens, width], as a saved tensor."""

    def pack(saved: Tensor) -> Tensor | tuple[int, Parked]:
        is_hidden_state = saved.ndim >= 3 and saved.shape[:2] == (1, tokens) and saved.shape[-1] > 1
        has_gaps = not saved.permute(axes_in_memory(saved)).is_contiguous()  # a slice, whose base would stay anyway
        if not is_hidden_state or has_gaps:
            return saved.detach()
        return offloader.begin_layer(), offloader.park(saved)

    def unpack(packed: Tensor | tuple[int, Parked]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        layer, parked = packed
        saved = parked.fetch()
        offloader.prefetch(layer - 1)
        return saved

    return saved_tensors_hooks(pack, unpack)
