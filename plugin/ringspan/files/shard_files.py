"""safetensors files that are too large to hold: their headers, and reading parts of them from a bucket.

| length of the header, 8 bytes | header: JSON with each tensor's dtype, shape and offsets | values ... |
"""

import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.futures import Future

from ringspan.files import storage

_REQUESTS = 8  # at one time, on each rank


def safetensors_header(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and each tensor's offset after it. safetensors itself gives the order and the dtypes' names."""
    from safetensors.torch import save

    blanks = {name: torch.empty(0, dtype=x.dtype, device="cpu") for name, x in tensors.items()}
    try:
        header = json.loads(save(blanks, {"format": "pt"} | (metadata or {}))[8:])
    except Exception as error:  # the kind differs between its versions
        raise ValueError(f"safetensors cannot store one of the dtypes: {error}") from error
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))  # so that equal files have equal checksums
    offsets, end = {}, 0
    for name in (name for name in header if name in tensors):
        offsets[name], end = end, end + tensors[name].nbytes
        header[name] |= {"shape": list(tensors[name].shape), "data_offsets": [offsets[name], end]}
    return _framed(header), offsets


def _framed(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def reader_of(checkpoint: Path) -> dcp.StorageReader:
    return _BucketReader(checkpoint) if storage.is_remote(checkpoint) else dcp.HuggingFaceStorageReader(str(checkpoint))


class _Stored(NamedTuple):
    """One rank's slice of a tensor."""

    file: Path
    start: int  # of its values in the file
    shape: list[int]
    dtype: torch.dtype


class _BucketReader(dcp.FileSystemReader):
    """torch's reader opens only local files. With this one, a rank fetches just the rows that it needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder.name)
        self._folder = folder
        self._metadata: dcp.Metadata | None = None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        self._metadata = self._metadata or self._read_headers()
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for first in range(0, len(plan.items), _REQUESTS):  # in rounds, which bounds the memory
                items = plan.items[first : first + _REQUESTS]
                for item, values in zip(items, pool.map(self._fetch, items), strict=True):
                    planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(values))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_headers(self) -> dcp.Metadata:
        files = [self._folder / name for name in storage.files_under(self._folder) if name.endswith(".safetensors")]
        tensors: dict[str, Any] = {}
        places = {}
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for name, offsets, stored in (each for slices in pool.map(_slices_in, files) for each in slices):
                ends = torch.Size(map(sum, zip(offsets, stored.shape, strict=True)))
                whole = tensors.setdefault(name, dcp.TensorStorageMetadata(TensorProperties(stored.dtype), ends, []))
                whole.size = torch.Size(map(max, whole.size, ends))
                whole.chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(stored.shape)))
                places[MetadataIndex(name, offsets)] = stored
        return dcp.Metadata(tensors, storage_data=places)

    def _fetch(self, item: dcp.ReadItem) -> Tensor:
        stored: _Stored = self.storage_data[item.storage_index]
        if not math.prod(item.lengths):
            return torch.empty(item.lengths, dtype=stored.dtype, device="cpu")
        first, rows = (item.storage_offsets[0], item.lengths[0]) if stored.shape else (0, 1)
        row_bytes = math.prod(stored.shape[1:]) * stored.dtype.itemsize
        raw = storage.read_range(stored.file, stored.start + first * row_bytes, rows * row_bytes)
        values = torch.frombuffer(bytearray(raw), dtype=stored.dtype).view(rows, *stored.shape[1:])
        for axis in range(1, len(stored.shape)):
            values = values.narrow(axis, item.storage_offsets[axis], item.lengths[axis])
        return values.reshape(item.lengths)


def _slices_in(file: Path) -> list[tuple[str, list[int], _Stored]]:
    """List a file's slices, each with its name and its offset along each axis of the full tensor."""
    from safetensors.torch import load

    length = int.from_bytes(storage.read_range(file, 0, 8), "little")
    header = json.loads(storage.read_range(file, 8, length))
    sharding = json.loads(header.pop("__metadata__")["DCP_SHARDING_INFO"])
    blanks = {entry["dtype"]: entry | {"shape": [0], "data_offsets": [0, 0]} for entry in header.values()}
    dtypes = {name: blank.dtype for name, blank in load(_framed(blanks)).items()}
    return [
        (
            name,
            sharding[name]["saved_offsets"],
            _Stored(file, 8 + length + entry["data_offsets"][0], entry["shape"], dtypes[entry["dtype"]]),
        )
        for name, entry in header.items()
    ]
