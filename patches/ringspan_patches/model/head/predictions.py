"""What a rank's head must compute: each of its tokens, with each thing that a row asks of that token."""

from functools import singledispatch

import torch
from torch import Tensor

from ringspan.comm.collectives import unshard
from ringspan.nn.loss import IGNORED, Head, tiled_loss
from ringspan_patches.model.shard import Shard


class Predictions:
    """One for each local token. They are worked out on the host, which needs to know how many have a target."""

    targets: Tensor  # [predictions], on the host
    more: list[Tensor]  # each [1, predictions, ...], on the device: what else is asked of them
    repeats: Tensor | None = None  # [predictions], on the host: how many slots each one serves, if not always one
    has_one_scale = True  # all tokens count for one loss, as a fused kernel needs

    def __init__(self, shard: Shard, targets: Tensor, *more: Tensor) -> None:
        self._shard = shard
        self.targets, self.more = targets.flatten()[shard.slots], [shard.take(x) for x in more]
        self.targets[shard.count :] = IGNORED  # the shard's spare token

    @property
    def of_served_slots(self) -> Tensor:
        """The prediction for each slot that this rank serves, on the host."""
        return torch.arange(self._shard.count, device="cpu")

    def hidden(self, local: Tensor) -> Tensor:
        """From [1, local tokens, width] to [1, predictions, width]."""
        return local

    def restore(self, results: Tensor) -> Tensor:
        """From [1, predictions, ...] to [rows, length, ...] on every rank."""
        return self._shard.restore(results)

    def shares_of_the_loss(self, head: Head, hidden: Tensor, divisor: Tensor) -> Tensor:
        """What this rank's tokens add to the loss. `hidden` is [predictions, width]."""
        return tiled_loss(head, hidden, self.targets, divisor, self.repeats)

    def total(self, shares: Tensor) -> Tensor:
        """The loss of this rank's batch, from all ranks' shares."""
        ring = self._shard.transport
        return unshard(shares.reshape(1), torch.arange(ring.size, device=shares.device).split(1), ring.size, ring).sum()


@singledispatch
def predictions_for(shard: Shard, targets: Tensor, *more: Tensor) -> Predictions:
    """All are integers [rows, length, ...]. A kind of shard may register its own."""
    return Predictions(shard, targets, *more)
