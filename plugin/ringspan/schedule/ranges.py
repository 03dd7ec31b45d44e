"""Sets of tokens, described as ranges so that their cost does not grow with the row."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

Selection = slice | Tensor  # what to index a token axis with


def expand_ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """The integers of each range, one range after another: starts [2, 7] and sizes [3, 2] give [2, 3, 4, 7, 8]."""
    # The result is a running sum of ones, with a jump added where each range begins.
    first_places = sizes.cumsum(0) - sizes
    jumps = (starts - first_places).diff(prepend=starts.new_ones(1))
    increments = starts.new_ones(int(sizes.sum()) + 1).index_add_(0, first_places, jumps)
    return increments.cumsum_(0)[:-1]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait for the device."""
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class Ranges:
    """Ranges of tokens, in the order in which they are to be selected. Some may be empty."""

    starts: Tensor  # [ranges]
    sizes: Tensor  # [ranges]
    _selections: dict[torch.device, Selection] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        """The number of tokens."""
        return int(self.sizes.sum())

    def on(self, device: torch.device) -> Selection:
        """What to index a tensor on `device` with. It is made once, and serves all layers."""
        if device not in self._selections:
            self._selections[device] = self._select(device)
        return self._selections[device]

    def _select(self, device: torch.device) -> Selection:
        has_tokens = self.sizes > 0
        starts, sizes = self.starts[has_tokens], self.sizes[has_tokens]
        stops = starts + sizes
        if torch.equal(starts[1:], stops[:-1]):  # the ranges touch, and a slice copies nothing
            first = int(starts[0]) if len(starts) else 0
            return slice(first, first + len(self))
        return to_device(expand_ranges(starts, sizes), device)
