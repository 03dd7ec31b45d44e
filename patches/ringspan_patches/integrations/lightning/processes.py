"""What the Trainer's and Fabric's strategies share: starting the ring, and counting it as one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

from ringspan.comm.nccl import add_network_channels
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import adopt_random_state, random_state
from ringspan.nn.weights import whole_tensor
from ringspan_patches.integrations import patching
from ringspan_patches.integrations.patching import Function, Patch
from ringspan_patches.integrations.pool import Pool, start_pool
from ringspan_patches.integrations.ring import Ring, start_ring

if TYPE_CHECKING:
    DDPStrategy = Any
else:
    DDPStrategy = object  # `RingStrategy` puts the real one behind these classes

_metrics_group: dist.ProcessGroup | None = None  # from the strategy that started last, if that has a fixed size


class RingAsOneProcess(DDPStrategy):
    def __init__(self) -> None:
        super().__init__()
        self._ranks_per_process: int = 1 if self.cp == "dynamic" else self.cp
        self._ring: Ring | None = None
        self._reads_a_stream = False
        self._settings = f"cp={self.cp!r}, data_parallel={self.data_parallel!r}, **{dict(sorted(self.options.items()))}"

    def setup_environment(self) -> None:
        global _metrics_group
        if (ranks := self.num_nodes * self.num_processes) % self._ranks_per_process:
            raise ValueError(f"cp={self.cp} must divide devices x num_nodes, which is {ranks}.")
        if self._ranks_per_process > 1 and self.root_device.type == "cuda":
            add_network_channels()
        _apply_patches()
        super().setup_environment()
        self._ring_or_pool: Ring | Pool | None
        if self.cp == "dynamic":
            self._ring_or_pool = start_pool(True, self.options, "mesh")
        else:
            patching.require("torchmetrics")
            self._ring_or_pool = self._ring = start_ring(self.cp, 1, self.options, self.root_device, "mesh")
            _metrics_group = self._ring.peers.group

    @property
    def world_size(self) -> int:
        return max(1, super().world_size // self._ranks_per_process)

    @property
    def global_rank(self) -> int:
        return super().global_rank // self._ranks_per_process

    @property
    def is_global_zero(self) -> bool:
        return super().global_rank == 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def counting_ranks(self) -> Any:
        """Inside, `world_size`, `global_rank` and the collectives go by ranks."""
        return swapped(self, "_ranks_per_process", 1)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return super().all_gather(tensor, self._across_rings(group), sync_grads)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return super().broadcast(obj, src * self._ranks_per_process)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        with self.counting_ranks():  # a ring's ranks may differ, as over a time limit, and must still act together
            return super().reduce_boolean_decision(decision, all)

    def _across_rings(self, group: Any) -> Any:
        if self._ring and self._ranks_per_process > 1 and group in (None, dist.group.WORLD):
            return self._ring.peers.group
        return group

    def process_dataloader(self, dataloader: Any) -> Any:
        """A ring takes its first rank's batches, so a sampler that goes by ranks would lose the others' data."""
        batch_sampler = getattr(dataloader, "batch_sampler", None)
        for sampler in getattr(dataloader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None):
            parts = sampler.num_replicas if isinstance(sampler, DistributedSampler) else 1
            if parts > self.world_size and self._ranks_per_process > 1:
                raise UnsupportedError(
                    f"A DistributedSampler splits the data {parts} ways, but with cp={self.cp} the "
                    f"number of rings is {self.world_size}. Leave it out, or make it with "
                    "`**strategy.distributed_sampler_kwargs`."
                )
        self._reads_a_stream |= isinstance(getattr(dataloader, "dataset", None), IterableDataset)
        return super().process_dataloader(dataloader)

    def _first_ranks(self, batch: Any) -> Any:
        """The first rank's batch. Its random state comes along, so that a head's dropout is one draw for the ring."""
        if self._ring is None or self._ring.cp == 1:
            return batch
        if self._reads_a_stream and not self._ring.is_the_same(batch):  # it may have split itself by rank
            raise UnsupportedError(
                "The ranks of a ring have read different batches beside an IterableDataset, so data could be lost. "
                "Split it by Lightning's global_rank and world_size, not torch.distributed's, and seed all ranks alike."
            )
        mine = random_state(self.root_device)
        batch, state = self._ring.first_ranks((batch, mine))
        if state is not mine:
            adopt_random_state(state, self.root_device)
        return batch


def _sync_across_rings(
    plain: Function, metric: Any, dist_sync_fn: Any = None, process_group: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if _metrics_group is not None and (process_group or metric.process_group) in (None, dist.group.WORLD):
        process_group = _metrics_group
    return plain(metric, dist_sync_fn, process_group, *args, **kwargs)


def _forget_the_metrics_group(plain: Function, strategy: Any) -> None:
    global _metrics_group
    _metrics_group = None
    plain(strategy)


@contextmanager
def _one_rank_first(plain: Function, fabric: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        with fabric.strategy.counting_ranks() if isinstance(fabric.strategy, RingAsOneProcess) else ExitStack():
            stack.enter_context(plain(fabric, *args, **kwargs))
        yield


def _norms_of_full_gradients(plain: Function, module: Any, norm_type: Any, *args: Any, **kwargs: Any) -> Any:
    """Each gradient is replaced by its norm over all shards, a scalar whose norm is the same."""
    norms = [
        (name, SimpleNamespace(grad=whole_tensor(weight.grad.norm(float(norm_type)))))
        for name, weight in module.named_parameters()
        if weight.grad is not None
    ]
    return plain(SimpleNamespace(named_parameters=lambda: norms), norm_type, *args, **kwargs)


_TRAINERS = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"
PATCHES = [
    Patch(
        "torchmetrics.metric:Metric.sync",
        _sync_across_rings,
        "A metric syncs over all ranks by itself, and so would count each sample cp times.",
        parameters=("dist_sync_fn", "process_group"),
    ),
    *(
        Patch(
            f"{package}.strategies.strategy:Strategy.setup_environment",
            _forget_the_metrics_group,
            "Under a later strategy without a ring, metrics sync over all ranks again.",
        )
        for package in (*_TRAINERS, *_FABRICS)
    ),
    *(
        Patch(
            f"{package}.utilities.grads:grad_norm",
            _norms_of_full_gradients,
            "It fails on gradients that FSDP2 has sharded.",
            parameters=("module", "norm_type"),
            with_aliases=True,
        )
        for package in _TRAINERS
    ),
    *(
        Patch(
            f"{package}.fabric:Fabric.rank_zero_first",
            _one_rank_first,
            "It goes by global_rank, so all ranks of the first ring would download or write at once.",
        )
        for package in _FABRICS
    ),
]


@cache
def _apply_patches() -> None:
    for patch in PATCHES:
        patch.apply()
