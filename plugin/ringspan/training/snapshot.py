"""One rank's share of a checkpoint, copied to the host so that training may go on while it is written.

The copy is laid out as the file will be, so writing needs no further memory and hardly holds Python's lock:

    tensors    | embedding     | q_proj | k_proj | exp_avg of the embedding  | ...
    slabs      | 0         | 1         | 2         | 3         | 4       |
    file       header, slab 0, slab 1, ...
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner

from ringspan.comm.failures import gather_objects, rank_and_world
from ringspan.comm.timeouts import prompt_group

SLAB = 2**26  # bytes. torch rounds pinned memory up to a power of two, so one buffer for all could take twice its size.

_SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class Slice:
    """The part of a tensor that this rank holds, and where it begins along each axis of the whole."""

    name: str
    offsets: tuple[int, ...]
    values: Tensor


def local_slices(tensors: dict[str, Tensor]) -> list[Slice]:
    """They share the tensors' memory. Raises ValueError for a dtype that cannot be stored."""
    planner: Any = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    slices = []
    for item in planner.create_local_plan().items:
        name, values = item.index.fqn, planner.resolve_data(item).detach()
        if values.dtype not in _SAFETENSORS_NAMES:
            raise ValueError(f"{name} is in {values.dtype}, which safetensors cannot store.")
        if values.numel() or not math.prod(item.tensor_data.size):  # a short tensor leaves some ranks nothing
            slices.append(Slice(name, tuple(item.tensor_data.chunk.offsets), values))
    return slices


class Snapshot:
    """It keeps its memory, and the division of the work between the ranks, from one save to the next."""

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
        """Copy them to the host, over the previous copy, and wait for that."""
        slices = sorted(slices, key=lambda each: -each.values.itemsize)  # so that each is aligned in the file
        gpus = {each.values.device for each in slices if each.values.is_cuda}
        self._header, self._size = _header(slices), sum(each.values.nbytes for each in slices)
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

    def files(self) -> dict[str, Iterator[bytes | memoryview]]:
        """This rank's safetensors file, in chunks and by the name that torch would give it. It may have none."""
        name = f"shard-{rank_and_world()[0] + 1:05}-model-00001-of-00001.safetensors"
        return {name: self._chunks()} if self._header else {}

    def _chunks(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for start, slab in zip(range(0, self._size, SLAB), self._slabs, strict=False):
            yield slab[: self._size - start].numpy().data


def _header(slices: list[Slice]) -> bytes:
    """As torch's `HuggingFaceStorageWriter` has it. That writer itself would copy all the values twice more."""
    if not slices:
        return b""
    offsets = json.dumps({each.name: {"saved_offsets": each.offsets} for each in slices})
    entries: dict[str, Any] = {"__metadata__": {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "format": "pt"}}
    end = 0
    for each in slices:
        start, end = end, end + each.values.nbytes
        dtype = _SAFETENSORS_NAMES[each.values.dtype]
        entries[each.name] = {"dtype": dtype, "shape": list(each.values.shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
