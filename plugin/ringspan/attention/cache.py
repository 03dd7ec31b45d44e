"""Carrying attention's results from a checkpointed forward to its recompute, which then skips the ring."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Result = tuple[Tensor, Tensor]  # output and log-sum-exp


@dataclass
class AttentionCache:
    """One layer's results, in the order of its calls: it makes several under `tile_kv_heads`."""

    offload: bool = False  # keep the results in host memory
    recording: bool = True  # the owner turns it off when the forward is over
    _results: deque[Result] = field(default_factory=deque)

    def recall_or(self, compute: Callable[[], Result], device: torch.device) -> Result:
        """In a recompute, hand over the oldest kept result. Otherwise run `compute`."""
        if self._results and not self.recording:
            out, lse = self._results.popleft()
            return out.to(device, non_blocking=True), lse.to(device, non_blocking=True)
        out, lse = compute()
        if self.recording:
            self._results.append((to_host(out), to_host(lse)) if self.offload else (out.detach(), lse))
        return out, lse


def to_host(tensor: Tensor) -> Tensor:
    """A copy in pinned memory that the host does not wait for. Only the device's own stream may read it."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)
