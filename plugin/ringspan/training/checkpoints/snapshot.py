"""One rank's share of a checkpoint, copied to the host so that training may go on while it is written.

The copy is laid out as the file will be, so writing needs no further memory and hardly holds Python's lock:

    tensors    | embedding     | q_proj | k_proj | exp_avg of the embedding  | ...
    slabs      | 0         | 1         | 2         | 3         | 4       |
    file       header, slab 0, slab 1, ...
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner

from ringspan.comm.failures import gather_objects, rank_and_world
from ringspan.comm.timeouts import prompt_group
from ringspan.files.shard_files import safetensors_header

SLAB = 2**26  # bytes. torch rounds pinned memory up to a power of two, so one buffer for all could take twice its size.


@dataclass(frozen=True)
class Slice:
    """The part of a tensor that this rank holds, and where it begins along each axis of the whole."""

    name: str
    offsets: tuple[int, ...]
    values: Tensor


def local_slices(tensors: dict[str, Tensor]) -> list[Slice]:
    """Return this rank's slices of the tensors, as views of their memory."""
    planner: Any = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    slices = []
    for item in planner.create_local_plan().items:
        name, values = item.index.fqn, planner.resolve_data(item).detach()
        if values.numel() or not math.prod(item.tensor_data.size):  # a short tensor leaves some ranks nothing
            slices.append(Slice(name, tuple(item.tensor_data.chunk.offsets), values))
    return slices


class Snapshot:
    """A host copy of this rank's slices. Its buffers and the ranks' shares are reused from save to save."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._held: list[tuple[str, tuple[int, ...], int]] | None = None  # each slice's name, offsets and bytes
        self._mine: set[str] = set()
        self._slabs: list[Tensor] = []
        self._header, self._size = b"", 0

    def my_share(self, slices: list[Slice]) -> list[Slice]:
        """Of the ranks that hold one slice, the one with the least to write takes it. Every rank must call it."""
        held = [(each.name, each.offsets, each.values.nbytes) for each in slices]
        if any(gather_objects(held != self._held, prompt_group())):
            holders: dict[tuple[str, tuple[int, ...], int], list[int]] = {}
            for rank, theirs in enumerate(gather_objects(held, prompt_group())):
                for entry in theirs:
                    holders.setdefault(entry, []).append(rank)
            me, world = rank_and_world()
            loads, self._mine, self._held = [0] * world, set(), held
            for (name, _, size), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][2])):
                writer = min(ranks, key=loads.__getitem__)
                loads[writer] += size
                if writer == me:
                    self._mine.add(name)
        return [each for each in slices if each.name in self._mine]

    def take(self, slices: list[Slice]) -> None:
        """Copy the slices to the host, over the previous copy, and wait for that."""
        self._header, places = _header(slices)
        slices = sorted(slices, key=lambda each: places[each.name])
        gpus = {each.values.device for each in slices if each.values.is_cuda}
        self._size = sum(each.values.nbytes for each in slices)
        while len(self._slabs) * SLAB < self._size:
            pinned = self._pinned and bool(gpus)
            self._slabs.append(torch.empty(SLAB, dtype=torch.uint8, device="cpu", pin_memory=pinned))
        position = 0
        for each in slices:
            rest = each.values.contiguous().view(-1)
            rest = rest.as_strided(rest.shape, (1,)).view(torch.uint8)  # a single element may have any stride
            while len(rest):
                room = self._slabs[position // SLAB][position % SLAB :][: len(rest)]
                room.copy_(rest[: len(room)], non_blocking=self._pinned)
                rest, position = rest[len(room) :], position + len(room)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def files(self) -> dict[str, list[bytes | memoryview]]:
        """This rank's safetensors file, in chunks and by the name that torch would give it. It may have none."""
        name = f"shard-{rank_and_world()[0] + 1:05}-model-00001-of-00001.safetensors"
        slabs = zip(range(0, self._size, SLAB), self._slabs, strict=False)
        chunks = [slab[: self._size - start].numpy().data for start, slab in slabs]
        return {name: [self._header, *chunks]} if self._header else {}


def _header(slices: list[Slice]) -> tuple[bytes, dict[str, int]]:
    """Build the header as torch's `HuggingFaceStorageWriter` does. That writer would take twice the memory."""
    if not slices:
        return b"", {}
    offsets = json.dumps({each.name: {"saved_offsets": each.offsets} for each in slices})
    metadata = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0"}
    return safetensors_header({each.name: each.values for each in slices}, metadata)
