"""The head of a pooled step. It runs where the tokens are, and only numbers for each token, or the loss, go back."""

from typing import Any

import torch
from torch import Tensor

from ringspan.comm.collectives import all_to_all
from ringspan.nn.loss import Head, tiled_loss
from ringspan.schedule.ranges import to_device
from ringspan_patches.features.dynamic.exchange import Exchange
from ringspan_patches.model.head.predictions import Predictions, predictions_for
from ringspan_patches.model.shard import Shard


class PooledHiddenStates:
    """Stands for the shard where the head gets its hidden states."""

    def __init__(self, exchange: Exchange, own_shard: Shard, own_hidden: Tensor) -> None:
        """The last two are this rank's own batch, as if it had not been pooled."""
        self.exchange, self.transport, self.device = exchange, exchange.transport, own_shard.device
        self._own = own_shard, own_hidden

    def with_own_tokens(self, _: Tensor) -> tuple[Shard, Tensor]:
        return self._own


class PooledPredictions(Predictions):
    has_one_scale = False

    def __init__(self, pooled: Any, targets: Tensor, *more: Tensor) -> None:
        self._exchange: Exchange = pooled.exchange
        self._own_shard, _ = pooled.with_own_tokens(None)
        asked, _ = self._exchange.members.gather(targets, *more)
        self._inner = inner = predictions_for(self._exchange.shard, *asked)
        self.targets, self.more = inner.targets, inner.more

    def hidden(self, local: Tensor) -> Tensor:
        return self._inner.hidden(local)

    def restore(self, results: Tensor) -> Tensor:
        """To [rows, length, ...] of this rank's own batch."""
        by_slot = results[0, to_device(self._inner.of_served_slots, results.device)]
        _, (own,) = self._exchange.to_owners([by_slot])
        return self._own_shard.restore(own[None])

    def shares_of_the_loss(self, head: Head, hidden: Tensor, divisor: Tensor) -> Tensor:
        """[ranks]: what this rank's tokens add to each owner's loss."""
        exchange, ranks = self._exchange, self._exchange.transport
        owners = exchange.owners_of(exchange.shard.served_slots)
        repeats = torch.zeros(len(self.targets), ranks.size, dtype=torch.long, device="cpu")
        repeats.index_put_((self._inner.of_served_slots, owners), torch.ones_like(owners), accumulate=True)
        divisors = ranks.all_gather(divisor.detach().float().reshape(()), "to count the targets")
        return tiled_loss(head, hidden, self.targets, divisors, repeats)

    def total(self, shares: Tensor) -> Tensor:
        ranks = self._exchange.transport
        return torch.cat(all_to_all(shares.split(1), [(1,)] * ranks.size, ranks)).sum()


predictions_for.register(PooledHiddenStates, PooledPredictions)
