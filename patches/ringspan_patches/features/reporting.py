"""What a forward tells the user: the first line, and its tokens and arithmetic for the meters."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ringspan.comm.topology import Topology
from ringspan.costs.flops import BACKWARD_COST, FlopModel, flops_per_pair
from ringspan.training.monitoring.meter import count_forward, running_meters
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey


class FirstLine:
    """The one line that shows that the ring is on, with what the first forward really did."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._printed = topology, False

    @torch.compiler.disable
    def __call__(self, shard: Shard) -> None:
        if self._printed or dist.get_rank() != 0:
            return
        self._printed, counts, (pp, dp, cp, tp) = True, shard.layout.counts, self._topology.shape
        sizes = f"dp={dp} cp={cp} tp={tp}" + (f" pp={pp}" if pp > 1 else "")
        kernels = " + ".join(sorted(shard.attention.kernel_names)) or "none"
        shared = " distinct ones" if sum(counts) < len(shard.batch.stretches) else ""
        print(
            f"ringspan: {sizes}, kernel {kernels}, "
            f"{max(counts):,} tokens per rank of the first batch's {sum(counts):,}{shared}",
            file=sys.stderr,
            flush=True,
        )


class WorkCounter:
    """Counts what this rank does in each forward of one model."""

    def __init__(self, model: Any, decoder: nn.Module, ranks_per_replica: int) -> None:
        self._model, self._decoder = model, decoder
        self.ranks_per_replica = ranks_per_replica  # those that see the same batch
        self.tp = 1  # ranks that share the work on weights which have their whole shape
        self.is_on = True
        self._weights: dict[tuple[int, int], FlopModel] = {}  # by the numbers of modules and of trainable weights

    @torch.compiler.disable
    def count(self, shard: Shard, survey: Survey) -> None:
        if not (self.is_on and running_meters()):
            return
        weights, trains = self._flops_in_weights(survey), torch.is_grad_enabled()
        in_weights = shard.count * (weights.per_trained_token if trains else weights.per_token) / self.tp
        in_attention = sum(pairs * flops_per_pair(*sizes) for pairs, sizes in shard.attention.work())
        real = len(shard.batch.stretches) if shard.batch.is_key is None else int(shard.batch.is_key.sum())
        tokens = real / self.ranks_per_replica if trains else 0
        count_forward(tokens, in_weights + in_attention * (1 + BACKWARD_COST * trains))

    def _flops_in_weights(self, survey: Survey) -> FlopModel:
        if (key := (len(survey.names), len(survey.trainable))) not in self._weights:
            self._weights[key] = FlopModel.of_text(self._model, self._decoder)
        return self._weights[key]
