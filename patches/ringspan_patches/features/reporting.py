"""What a forward tells the user: the first line, and its tokens and arithmetic for the meters."""

import sys
import warnings

import torch
import torch.distributed as dist

from ringspan.comm.topology import Topology
from ringspan.costs.counting import count_forward, is_counting
from ringspan.costs.flops import BACKWARD_COST, FlopModel, flops_per_pair
from ringspan.errors import PerformanceWarning
from ringspan.sharded import Form
from ringspan_patches.model.call import Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing, OnRing
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey


class FirstLine(Feature):
    """The one line that shows that the ring is on, with what the first forward really did."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._printed = topology, False

    def after_layers(self, step: Step, shard: Shard) -> None:
        if not self._printed:
            kernels, counts = " + ".join(sorted(shard.attention.kernel_names)) or "none", shard.layout.counts
            self._print(f"kernel {kernels}", counts, " distinct ones" * (sum(counts) < len(shard.batch.stretches)))

    def after_module(self, largest: Form | None) -> None:
        if not self._printed and largest:
            self._print("sharded tensors", largest.spread.owners.bincount().tolist())

    def _print(self, how: str, counts: list[int], remark: str = "") -> None:
        self._printed, (pp, dp, cp, tp) = True, self._topology.shape
        sizes = f"dp={dp} cp={cp} tp={tp}" + (f" pp={pp}" if pp > 1 else "")
        tokens = f"{max(counts):,} tokens per rank of the first batch's {sum(counts):,}{remark}"
        if dist.get_rank() == 0:
            print(f"ringspan: {sizes}, {how}, {tokens}", file=sys.stderr, flush=True)


class TokenCounter(Feature):
    """Counts the tokens of a module that is no decoder. Its FLOPs are unknown."""

    def __init__(self, ring: OnRing) -> None:
        self._ring, self._has_run = ring, False

    def after_module(self, largest: Form | None) -> None:
        if not torch.is_grad_enabled():
            return
        if largest:
            count_forward(largest.tokens / self._ring.transport.size, 0)
        if not (largest or self._has_run or self._ring.transport.size == 1):
            warnings.warn(
                f"No layer of {type(self._ring.root).__name__} got a sequence to shard, so every rank of the ring has "
                "done all the work. Pass its stack of layers to ringspan.parallelize as `blocks`.",
                PerformanceWarning,
                stacklevel=1,
            )
        self._has_run = True


class WorkCounter(Feature):
    """Counts what this rank does in each forward of one model."""

    def __init__(self, ring: ModelOnRing, ranks_per_replica: int) -> None:
        self._ring, self._ranks_per_replica = ring, ranks_per_replica  # those that see the same batch
        self._weights: dict[tuple[int, int], FlopModel] = {}  # by the numbers of modules and of trainable weights

    def after_layers(self, step: Step, shard: Shard) -> None:
        if not (self._ring.caller.is_counted and is_counting()):
            return
        weights, trains = self._flops_in_weights(step.survey), torch.is_grad_enabled()
        tp = self._ring.tensor_parallel.size if self._ring.tensor_parallel else 1  # split weights have their full shape
        in_weights = shard.count * (weights.per_trained_token if trains else weights.per_token) / tp
        in_attention = sum(pairs * flops_per_pair(*sizes) for pairs, sizes in shard.attention.work())
        real = len(shard.batch.stretches) if shard.batch.is_key is None else int(shard.batch.is_key.sum())
        pooled = shard.transport.size // self._ring.transport.size  # so many ranks' batches are in this one
        tokens = real / self._ranks_per_replica / pooled if trains else 0
        count_forward(tokens, in_weights + in_attention * (1 + BACKWARD_COST * trains))

    def _flops_in_weights(self, survey: Survey) -> FlopModel:
        if (key := (len(survey.names), len(survey.trainable))) not in self._weights:
            self._weights[key] = FlopModel.of_text(self._ring.model, self._ring.decoder)
        return self._weights[key]
