"""Turning the mask that a model asks transformers for into the ring's intervals.

transformers composes a mask from small functions. Reading that composition, rather than the config,
gives each layer exactly the window or chunks that it would have had. An unknown part is refused.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ringspan.comm.host_copies import read_back
from ringspan.errors import UnsupportedError
from ringspan.schedule.mask import CommonKeys, Mask
from ringspan_patches.model.batch import Batch

MaskFunction = Callable[..., Any]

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
    if isinstance(function, ImplicitMask):
        return Mask.documents([batch.length] * batch.rows, function.is_causal)
    if isinstance(function, WithCommonKeys):
        return replace(read_mask(function.function, batch, layer), common=function.common)
    seen = _intervals(function, batch, layer) & Mask.documents(batch.doc_lengths, causal=False)
    if seen.broken_rule():
        raise UnsupportedError(f"{layer} has a mask whose edges move backwards along the row. Check position_ids.")
    return seen


def readable_on_the_host(function: MaskFunction) -> MaskFunction:
    """The same mask. A layer reads it at its first use, and should not have to wait for the device then."""
    match taken_apart(function):
        case "and_masks" | "or_masks" as kind, {"mask_functions": parts}:
            return getattr(masking_utils, kind)(*map(readable_on_the_host, parts))
        case "blockwise_overlay", {"block_sequence_ids": ids}:
            return masking_utils.blockwise_overlay(*read_back([ids]))
    return function


def taken_apart(function: MaskFunction) -> tuple[str, Mapping[str, Any] | None]:
    """The name of what made it and, if that is transformers' own, the variables that it closes over."""
    stock = inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"
    return name_of(function).split(".")[0], inspect.getclosurevars(function).nonlocals if stock else None


def name_of(function: MaskFunction) -> str:
    return getattr(function, "__qualname__", repr(function))


def _intervals(function: MaskFunction, batch: Batch, layer: str) -> Mask:
    tokens = len(batch.stretches)
    match taken_apart(function):
        case "and_masks" | "or_masks" as kind, {"mask_functions": parts}:
            combine = operator.and_ if kind == "and_masks" else operator.or_
            return reduce(combine, (_intervals(part, batch, layer) for part in parts))
        case "causal_mask_function", {}:
            return Mask.band(tokens, tokens, 0)
        case "bidirectional_mask_function" | "packed_sequence_mask_function", {}:  # the batch has the documents
            return Mask.band(tokens, tokens, tokens)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _intervals(inner, batch, layer)
        case "sliding_window_overlay", {"sliding_window": window}:
            return _window(batch, window - 1, batch.length)
        case "sliding_window_bidirectional_overlay", {"sliding_window": window}:
            return _window(batch, window, window)
        case "chunked_overlay", {"chunk_size": size}:
            start = batch.slots - _offsets_for_chunks(batch) % size
            return _from_slots(batch, start, start + size)
        case "blockwise_overlay", {"block_sequence_ids": ids} if blocks := _blocks(ids.cpu(), batch):
            return blocks
    raise UnsupportedError(f"{layer} has a mask overlay, {name_of(function)}, that ringspan does not understand.")


def _window(batch: Batch, before: int, after: int) -> Mask:
    if batch.padded_inside:  # a window counts that padding too
        return _from_slots(batch, batch.slots - before, batch.slots + after + 1)
    return Mask.band(len(batch.stretches), before, after)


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


def _blocks(ids: Tensor, batch: Batch) -> Mask | None:
    """Tokens with the same ID, an image's for example, see each other. None unless they are adjacent."""
    if ids.shape != (batch.rows, batch.length):
        return None
    slots = torch.arange(ids.numel(), device="cpu")
    groups = torch.where(ids.flatten() < 0, -1 - slots, ids.flatten() * batch.rows + slots // batch.length)
    runs, sizes = groups.unique_consecutive(return_counts=True)
    if len(runs.unique()) < len(runs):
        return None
    return _from_slots(batch, *Mask.documents(sizes.tolist(), causal=False).at(batch.slots))
