"""What a rank's head must compute: each of its tokens, with each thing that a row asks of that token.

Where rows share a prefix, its tokens have one target each, but for the last, which has one for each branch:

    rows     P Q a b        token    P Q Q a c
             P Q c d        target   Q a c b d
                            repeats  2 1 1 1 1
"""

import torch
from torch import Tensor

from ringspan.nn.loss import IGNORED
from ringspan.schedule.ranges import to_device
from ringspan_patches.features.prefixes.shard import ForestShard
from ringspan_patches.model.shard import Shard


class Predictions:
    """One for each local token. They are worked out on the host, which needs to know how many have a target."""

    targets: Tensor  # [predictions], on the host
    more: list[Tensor]  # each [1, predictions, ...], on the device: what else is asked of them
    repeats: Tensor | None = None  # [predictions], on the host: how many slots each one serves, if not always one

    def __init__(self, shard: Shard, targets: Tensor, *more: Tensor) -> None:
        self._shard = shard
        self.targets, self.more = targets.flatten()[shard.slots], [shard.take(x) for x in more]
        self.targets[shard.count :] = IGNORED  # the shard's spare token

    @staticmethod
    def of(shard: Shard, targets: Tensor, *more: Tensor) -> "Predictions":
        """All are integers [rows, length, ...]."""
        if isinstance(shard, ForestShard):
            return _DistinctPredictions(shard, targets, *more)
        return Predictions(shard, targets, *more)

    def hidden(self, local: Tensor) -> Tensor:
        """From [1, local tokens, width] to [1, predictions, width]."""
        return local

    def restore(self, results: Tensor) -> Tensor:
        """From [1, predictions, ...] to [rows, length, ...] on every rank."""
        return self._shard.restore(results)


class _DistinctPredictions(Predictions):
    _shard: ForestShard

    def __init__(self, shard: ForestShard, *asked: Tensor) -> None:
        self._shard = shard
        slots, tokens = shard.served
        by_slot = [x.cpu().flatten(0, 1)[slots] for x in asked]
        of_slot = _numbered(tokens, *by_slot)  # [served slots]: each one's prediction
        counts = of_slot.bincount()
        examples = of_slot.argsort()[counts.cumsum(0) - counts]  # [predictions]: a slot of each

        # One more prediction, which no slot uses, so that a rank with no token still runs its head.
        self.targets, *more = (torch.cat([x[examples], x.new_full((1, *x.shape[1:]), -1)]) for x in by_slot)
        self.targets[-1] = IGNORED
        self.more = [to_device(x[None], shard.device) for x in more]
        self.repeats = torch.cat([counts, counts.new_ones(1)])
        self._tokens = to_device(torch.cat([tokens[examples], tokens.new_zeros(1)]), shard.device)
        self._of_slot = to_device(of_slot, shard.device)

    def hidden(self, local: Tensor) -> Tensor:
        return local.index_select(1, self._tokens)

    def restore(self, results: Tensor) -> Tensor:
        return self._shard.restore_served(results[0, self._of_slot])


def _numbered(numbers: Tensor, *columns: Tensor) -> Tensor:
    """Number the entries from 0, so that two get the same number only if they are equal in all of these."""
    for column in columns if len(numbers) else ():
        values = column if column.ndim == 1 else column.unique(dim=0, return_inverse=True)[1]
        numbers = ((numbers << 32) + values - IGNORED).unique(return_inverse=True)[1]
    return numbers
