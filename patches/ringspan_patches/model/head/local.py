"""The loss or the log-probabilities from this rank's tokens alone, with no whole logits."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.collectives import unshard
from ringspan.nn.gathering import OneCall
from ringspan.nn.loss import IGNORED, tiled_logprobs, tiled_loss
from ringspan.nn.randomness import own_random_stream
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.step import Step
from ringspan_patches.model.targets import Targets


class LocalHead(ExitStack):
    """Around the model's forward, whose own call of the head then gets a single token. A method does the real work.

    To ZeRO-3 and FSDP2, that call and all the tiles are one call of each of the head's modules.
    """

    def __init__(self, step: Step, head: Head) -> None:
        super().__init__()
        self._head = head
        step.receive_hidden = self._receive
        self.callback(setattr, step, "receive_hidden", None)

    def _receive(self, shard: Shard, hidden: Tensor) -> None:
        self._shard, self._call = shard, self.enter_context(OneCall(self._head.modules, hidden))

    def logprobs(self, targets: Targets) -> Tensor:
        """[rows, length] on every rank."""
        shard, hidden = self._shard, self._call.input
        with own_random_stream(shard.transport.rank, hidden.device):
            local = tiled_logprobs(self._head.logits, hidden.squeeze(0), self._local_targets(targets))
        return shard.restore(self._call.finish(local)[None])

    def loss(self, targets: Targets, fused: dict[str, Any] | None = None) -> Tensor:
        """The whole batch's loss on every rank: in tiles, or from the model's own loss if the keywords `fused` ask."""
        transport, hidden = self._shard.transport, self._call.input
        ids, divisor = self._local_targets(targets), targets.divisor.to(hidden.device)
        with own_random_stream(transport.rank, hidden.device):
            if fused is None:
                share = tiled_loss(self._head.logits, hidden.squeeze(0), ids, divisor)
            else:
                labels = {"labels": ids[None], "shift_labels": ids[None], "num_items_in_batch": divisor}
                share = self._head(hidden, **labels, **fused).loss
        places = torch.arange(transport.size, device=share.device).split(1)
        return unshard(self._call.finish(share).reshape(1), places, len(places), transport).sum()

    def _local_targets(self, targets: Targets) -> Tensor:
        local = self._shard.take(targets.ids)[0]
        local[self._shard.count :] = IGNORED  # the shard's spare token
        return local
