"""The loss or the log-probabilities from this rank's tokens alone, with no whole logits."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ringspan.comm.timeline import named
from ringspan.nn.gathering import OneCall
from ringspan.nn.loss import IGNORED, tiled_logprobs, tiled_scores
from ringspan.nn.randomness import own_random_stream
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.call import LocalHiddenStates, Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.predictions import predictions_for
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.targets import Targets


class LocalHead(ExitStack, LocalHiddenStates):
    """Around the model's forward, whose own call of the head then gets a single token. A method does the real work.

    To ZeRO-3 and FSDP2, that call and all the tiles are one call of each of the head's modules.
    """

    def __init__(self, step: Step, head: Head) -> None:
        super().__init__()
        self.head, self._is_read = head, step.decision.has_unknown_reader and step.decision.head == "tiled loss"
        self.weights: dict[nn.Module, dict[str, Any]] = {}  # copies of the head's, with which one rank can run it alone
        self.enter_context(head.ring.run(replace(step, receiver=self)))

    def receive(self, shard: Shard, hidden: Tensor) -> Tensor:
        self._call = self.enter_context(OneCall(self.head.modules, hidden))
        if self._is_read and self.head.ring.keeps_own_batch and self.head.ring.gathers_weights():
            self.weights = {
                each: tree_map_only(Tensor, Tensor.clone, dict(each._parameters)) for each in self.head.modules
            }
        return super().receive(shard, hidden)

    def logprobs(self, targets: Targets) -> Tensor:
        """[rows, length] on every rank."""
        predictions = predictions_for(self.shard, targets.ids)
        hidden = predictions.hidden(self._call.input)
        with named("loss"), own_random_stream(self.shard.transport.rank, hidden.device):
            local = tiled_logprobs(self.head.logits, hidden.squeeze(0), predictions.targets)
        return predictions.restore(self._call.finish(local)[None])

    def scores(self, score: Callable[..., Tensor], targets: Targets, *more: Tensor) -> Tensor:
        """[rows, length, k] on every rank."""
        predictions = predictions_for(self.shard, targets.ids, *more)
        hidden, asked = predictions.hidden(self._call.input), (x[0] for x in predictions.more)
        with named("loss"), own_random_stream(self.shard.transport.rank, hidden.device):
            local = tiled_scores(self.head.logits, score, hidden.squeeze(0), predictions.targets, *asked)
        return predictions.restore(self._call.finish(local)[None])

    def loss(self, targets: Targets, fused: dict[str, Any] | None = None) -> Tensor:
        """The whole batch's loss on every rank: in tiles, or from the model's own loss if the keywords `fused` ask."""
        transport, predictions = self.shard.transport, predictions_for(self.shard, targets.ids)
        hidden, ids, repeats = predictions.hidden(self._call.input), predictions.targets, predictions.repeats
        divisor = targets.divisor(hidden.device)
        with named("loss"), own_random_stream(transport.rank, hidden.device):
            if fused is None or not predictions.has_one_scale:
                share = predictions.shares_of_the_loss(self.head.logits, hidden.squeeze(0), divisor)
            else:
                share = self._fused_loss(hidden, ids, divisor, repeats, fused)
        return predictions.total(self._call.finish(share))

    def _fused_loss(
        self, hidden: Tensor, ids: Tensor, divisor: Tensor, repeats: Tensor | None, keywords: dict[str, Any]
    ) -> Tensor:
        if repeats is not None:  # that loss takes no weights, so a target that counts twice is there twice
            copies = torch.repeat_interleave(torch.where(ids == IGNORED, 1, repeats))
            hidden, ids = hidden[:, to_device(copies, hidden.device)], ids[copies]
        ids = to_device(ids[None], hidden.device)
        return self.head(hidden, labels=ids, shift_labels=ids, num_items_in_batch=divisor, **keywords).loss
