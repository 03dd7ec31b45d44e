"""What the head must compute for a shard with shared prefixes.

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
from ringspan_patches.model.head.predictions import Predictions


class DistinctPredictions(Predictions):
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
        self._of_slot = of_slot

    @property
    def of_served_slots(self) -> Tensor:
        return self._of_slot

    def hidden(self, local: Tensor) -> Tensor:
        return local.index_select(1, self._tokens)

    def restore(self, results: Tensor) -> Tensor:
        return self._shard.restore_served(results[0, to_device(self._of_slot, results.device)])


def _numbered(numbers: Tensor, *columns: Tensor) -> Tensor:
    """Number the entries from 0, so that two get the same number only if they are equal in all of these."""
    for column in columns if len(numbers) else ():
        values = column if column.ndim == 1 else column.unique(dim=0, return_inverse=True)[1]
        numbers = ((numbers << 32) + values - IGNORED).unique(return_inverse=True)[1]
    return numbers
