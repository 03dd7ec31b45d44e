"""Bringing a sharded model's tensors to rank 0, one at a time."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ringspan.comm.failures import gather_objects
from ringspan.nn.weights import whole_tensor


class TensorEntry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    first_name: str  # another name than its own if it is tied
    owner: int  # the rank of this pipeline whose stage holds it
    is_weight: bool


class ShardedStateDict:
    """The plain model's state dict, of which this rank holds some shards. Every rank must make one.

    `stages` is this rank's pipeline, or None if each rank has all layers.
    """

    def __init__(self, model: nn.Module, stages: dist.ProcessGroup | None, left_out: Container[str] = ()) -> None:
        self.mine = {name: x for name, x in model.state_dict(keep_vars=True).items() if name not in left_out}
        self._stages, self._rank = stages, dist.get_rank()
        first_names: dict[int, str] = {}
        listing = {
            name: TensorEntry(
                x.shape, x.dtype, first_names.setdefault(id(x), name), self._rank, isinstance(x, nn.Parameter)
            )
            for name, x in self.mine.items()
        }
        self.entries: dict[str, TensorEntry] = {}
        for stage in [listing] if stages is None else gather_objects(listing, stages):
            self.entries |= {name: entry for name, entry in stage.items() if name not in self.entries}
        self._has_rank_0 = self._rank == 0 or (stages is not None and 0 in dist.get_process_group_ranks(stages))

    def cast(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Tensors travel in these dtypes from now on. The model keeps its own."""
        self.entries = {name: entry._replace(dtype=dtypes[entry.first_name]) for name, entry in self.entries.items()}

    def count_weights(self) -> int:
        own = (entry for name, entry in self.entries.items() if entry.first_name == name)
        return sum(entry.shape.numel() for entry in own if entry.is_weight)

    def gather(self, name: str, device: torch.device) -> Tensor | None:
        """The whole tensor on rank 0, and None elsewhere. All ranks must ask for the same names in the same order."""
        entry = self.entries[name]
        if entry.owner == self._rank:
            whole = whole_tensor(self.mine[name].detach().to(device, entry.dtype))
            if self._rank == 0:
                return whole
            if self._has_rank_0:
                dist.send(whole.contiguous(), 0, self._stages)
        elif self._rank == 0:
            dist.recv(whole := torch.empty(entry.shape, dtype=entry.dtype, device=device), entry.owner, self._stages)
            return whole
        return None
