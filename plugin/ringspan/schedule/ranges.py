"""Sets of rows, described as ranges so that their cost does not grow with the sequence."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

Selection = slice | Tensor


def expand_ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """The integers of each range, one range after another."""
    places = sizes.cumsum(0) - sizes
    jumps = (starts - places).diff(prepend=starts.new_ones(1))  # from one range's end to the next one's start
    return starts.new_ones(int(sizes.sum()) + 1).index_add_(0, places, jumps).cumsum_(0)[:-1]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait for the device."""
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class Rows:
    starts: Tensor
    sizes: Tensor
    _selections: dict[torch.device, Selection] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def on(self, device: torch.device) -> Selection:
        """What to index a tensor with: a slice, which copies nothing, where the ranges touch."""
        if device not in self._selections:
            starts, sizes = self.starts[self.sizes > 0], self.sizes[self.sizes > 0]
            if torch.equal(starts[1:], (starts + sizes)[:-1]):
                first = int(starts[:1].sum())
                self._selections[device] = slice(first, first + len(self))
            else:
                self._selections[device] = to_device(expand_ranges(starts, sizes), device)
        return self._selections[device]
