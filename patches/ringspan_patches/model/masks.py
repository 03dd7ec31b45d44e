"""Turning the mask that a model asks transformers for into the ring's intervals.

transformers composes a mask from small functions. Reading that composition, rather than the config,
gives each layer exactly the window or chunks that it would have had. Any other mask takes the general path.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import masking_utils

from ringspan.comm.host_copies import read_back
from ringspan.errors import UnsupportedError
from ringspan.schedule.mask import CommonKeys, Mask
from ringspan_patches.model.batch import Batch

MaskFunction = Callable[..., Any]

IRREGULAR_MASK = "{} has a mask with more than one interval of keys, or an overlay that is not from transformers."

# Older transformers count a packed row's chunks from the row's start, not from each document's.
_CHUNKS_FOLLOW_POSITIONS = hasattr(masking_utils, "remap_positions_for_packed_sequence")


@dataclass(frozen=True)
class WithCommonKeys:
    """A layer's mask function, for a call in which its queries see more keys than the row's tokens."""

    function: MaskFunction
    common: CommonKeys

    def __call__(self, *indices: Any) -> Any:
        return self.function(*indices)


@dataclass(frozen=True)
class ImplicitMask:
    """What attention sees when it gets no mask: its whole row, padding and other documents too."""

    is_causal: bool

    def __call__(self, row: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) | (not self.is_causal)


BY_THE_LAYERS_FLAG = ImplicitMask(True)  # this very object stands for either, until the layer's `is_causal` is known


def read_mask(function: MaskFunction, batch: Batch, layer: str) -> Mask:
    """The mask over the batch's real tokens."""
    if hasattr(batch, "mask"):  # one that several ranks have pooled
        return batch.mask(function, layer)
    if isinstance(function, ImplicitMask):
        return Mask.documents([batch.length] * batch.rows, function.is_causal)
    if isinstance(function, WithCommonKeys):
        return replace(read_mask(function.function, batch, layer), common=function.common)
    seen = parse(function, layer).intervals(batch) & Mask.documents(batch.doc_lengths, causal=False)
    if seen.broken_rule():
        raise UnsupportedError(f"{layer} has a mask whose edges move backwards along the sequence. Check position_ids.")
    return seen


def has_intervals(function: MaskFunction) -> bool:
    """Whether `read_mask` understands it."""
    if isinstance(function, ImplicitMask | WithCommonKeys):
        return True
    try:
        parse(function, "")
    except UnsupportedError:
        return False
    return True


def readable_on_the_host(function: MaskFunction) -> MaskFunction:
    """The same mask. A layer reads it at its first use, and should not have to wait for the device then."""
    match _taken_apart(function):
        case "and_masks" | "or_masks" as kind, {"mask_functions": parts}:
            return getattr(masking_utils, kind)(*map(readable_on_the_host, parts))
        case "blockwise_overlay", {"block_sequence_ids": ids}:
            return masking_utils.blockwise_overlay(*read_back([ids]))
    return function


def _taken_apart(function: MaskFunction) -> tuple[str, Mapping[str, Any] | None]:
    """The name of what made it and, if that is transformers' own, the variables that it closes over."""
    stock = inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"
    name = getattr(function, "__qualname__", repr(function))
    return name.split(".")[0], inspect.getclosurevars(function).nonlocals if stock else None


def parse(function: MaskFunction, layer: str) -> "Pattern":
    match _taken_apart(function):
        case "and_masks" | "or_masks" as kind, {"mask_functions": parts}:
            return _Combined([parse(part, layer) for part in parts], needs_all=kind == "and_masks")
        case "causal_mask_function", {}:
            return _Band(None, 0)
        case "bidirectional_mask_function" | "packed_sequence_mask_function", {}:  # the batch has the documents
            return _Band(None, None)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return parse(inner, layer)
        case "sliding_window_overlay", {"sliding_window": window}:
            return _Band(window - 1, None)
        case "sliding_window_bidirectional_overlay", {"sliding_window": window}:
            return _Band(window, window)
        case "chunked_overlay", {"chunk_size": size}:
            return _Chunks(size)
        case "blockwise_overlay", {"block_sequence_ids": ids}:
            if _are_adjacent(ids):
                return _Blocks(ids)
    raise UnsupportedError(IRREGULAR_MASK.format(layer))


def _are_adjacent(ids: Tensor) -> bool:
    """Whether the tokens of each block are."""
    if ids.is_meta:
        return True
    runs = _blocks_of(ids).unique_consecutive()
    return len(runs.unique()) == len(runs)


def _blocks_of(ids: Tensor) -> Tensor:
    """[slots]: a number for each block of each sequence, and for each token outside any."""
    rows, length = ids.shape
    ids, slots = ids.cpu().flatten(), torch.arange(ids.numel(), device="cpu")
    return torch.where(ids < 0, -1 - slots, ids * rows + slots // length)


class Pattern(Protocol):
    """A mask function, understood."""

    def intervals(self, batch: Batch) -> Mask:
        """The keys of each of the batch's real tokens, regardless of documents."""

    def first_keys(self, column: int, starts: list[int]) -> list[int]:
        """For decoding: the first column that the query at `column` sees, in sequences that begin at `starts`."""


class _Combined(NamedTuple):
    parts: list[Pattern]
    needs_all: bool  # or any

    def intervals(self, batch: Batch) -> Mask:
        return reduce(operator.and_ if self.needs_all else operator.or_, (x.intervals(batch) for x in self.parts))

    def first_keys(self, column: int, starts: list[int]) -> list[int]:
        by_sequence = zip(*(part.first_keys(column, starts) for part in self.parts), strict=True)
        return list(map(max if self.needs_all else min, by_sequence))


class _Band(NamedTuple):
    before: int | None  # keys on each side of the query, or None for all
    after: int | None

    def intervals(self, batch: Batch) -> Mask:
        tokens = len(batch.stretches)
        if self.before is None:
            return Mask.band(tokens, tokens, tokens if self.after is None else self.after)
        after = batch.length if self.after is None else self.after
        if batch.padded_inside:  # a window counts that padding too
            return _from_slots(batch, batch.slots - self.before, batch.slots + after + 1)
        return Mask.band(tokens, self.before, after)

    def first_keys(self, column: int, starts: list[int]) -> list[int]:
        return starts if self.before is None else [column - self.before] * len(starts)


class _Chunks(NamedTuple):
    size: int

    def intervals(self, batch: Batch) -> Mask:
        start = batch.slots - _offsets_for_chunks(batch) % self.size
        return _from_slots(batch, start, start + self.size)

    def first_keys(self, column: int, starts: list[int]) -> list[int]:
        return [column - (column - start) % self.size for start in starts]


class _Blocks(NamedTuple):
    """Tokens with the same ID, an image's for example, see each other."""

    ids: Tensor

    def intervals(self, batch: Batch) -> Mask:
        if self.ids.shape != (batch.rows, batch.length):
            raise UnsupportedError(f"The mask's blocks are {list(self.ids.shape)}, unlike the tokens.")
        _, sizes = _blocks_of(self.ids).unique_consecutive(return_counts=True)
        return _from_slots(batch, *Mask.documents(sizes.tolist(), causal=False).at(batch.slots))

    def first_keys(self, column: int, starts: list[int]) -> list[int]:
        return [column] * len(starts)  # a new token is in no block


def _from_slots(batch: Batch, start: Tensor, stop: Tensor) -> Mask:
    """From each token's interval of slots."""
    if batch.padded:
        start, stop = torch.searchsorted(batch.slots, start), torch.searchsorted(batch.slots, stop)
    return Mask.of_each_query(start, stop)


def _offsets_for_chunks(batch: Batch) -> Tensor:
    """[tokens]: how far each is from where transformers begins to count its chunks."""
    if not _CHUNKS_FOLLOW_POSITIONS or (batch.is_key is not None and not batch.packed):
        real = batch.real if batch.is_key is None else batch.is_key
        return batch.slots % batch.length - real.int().argmax(1)[batch.slots // batch.length]
    if batch.packed and batch.positions.ndim == 2:
        return batch.positions.flatten()[batch.slots].long()
    lengths = torch.tensor(batch.doc_lengths, device="cpu")
    return batch.slots - batch.slots[lengths.cumsum(0) - lengths].repeat_interleave(lengths)
