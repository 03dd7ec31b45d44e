"""Turning the mask that a model asks transformers for into the ring's intervals.

transformers composes a mask from small functions. Reading that composition, rather than the config,
gives each layer exactly the window or chunks that it would have had. An unknown part is refused.
"""

import inspect
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ringspan.errors import UnsupportedError
from ringspan.schedule.mask import Mask
from ringspan_patches.model.batch import Batch

MaskFunction = Callable[..., Any]

# Older transformers count a packed row's chunks from the row's start, not from each document's.
_CHUNKS_FOLLOW_POSITIONS = hasattr(masking_utils, "remap_positions_for_packed_sequence")


def read_mask(function: MaskFunction, batch: Batch, layer: str) -> Mask:
    """The mask over the batch's real tokens."""
    documents = Mask.documents(batch.doc_lengths, causal=False)
    # Windows count padding too, so intervals are worked out in slots and only then in tokens.
    offsets = batch.slots - batch.slots[documents.start]
    if not _CHUNKS_FOLLOW_POSITIONS:
        offsets = batch.slots % batch.length - batch.real.int().argmax(1)[batch.slots // batch.length]
    elif batch.packed and batch.positions.ndim == 2:
        offsets = batch.positions.flatten()[batch.slots].long()
    seen = _intervals(function, batch, offsets, layer)
    if batch.padded:
        seen = Mask(torch.searchsorted(batch.slots, seen.start), torch.searchsorted(batch.slots, seen.stop))
    seen &= documents
    if (seen.start.diff() < 0).any() or (seen.stop.diff() < 0).any():
        raise UnsupportedError(f"{layer} has a mask whose edges move backwards along the row. Check position_ids.")
    return seen


def _intervals(function: MaskFunction, batch: Batch, offsets: Tensor, layer: str) -> Mask:
    slots = batch.slots
    first, last = torch.zeros_like(slots), torch.full_like(slots, batch.rows * batch.length)
    stock = inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"
    name = getattr(function, "__qualname__", repr(function))
    match name.split(".")[0], inspect.getclosurevars(function).nonlocals if stock else None:
        case "and_masks" | "or_masks" as kind, {"mask_functions": parts}:
            combine = operator.and_ if kind == "and_masks" else operator.or_
            return reduce(combine, (_intervals(part, batch, offsets, layer) for part in parts))
        case "causal_mask_function", {}:
            return Mask(first, slots + 1)
        case "bidirectional_mask_function" | "packed_sequence_mask_function", {}:  # the batch has the documents
            return Mask(first, last)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _intervals(inner, batch, offsets, layer)
        case "sliding_window_overlay", {"sliding_window": window}:
            return Mask(slots - window + 1, last)
        case "sliding_window_bidirectional_overlay", {"sliding_window": window}:
            return Mask(slots - window, slots + window + 1)
        case "chunked_overlay", {"chunk_size": size}:
            start = slots - offsets % size
            return Mask(start, start + size)
        case "blockwise_overlay", {"block_sequence_ids": ids} if blocks := _blocks(ids.cpu(), batch):
            return blocks
    raise UnsupportedError(f"{layer} has a mask overlay, {name}, that ringspan does not understand.")


def _blocks(ids: Tensor, batch: Batch) -> Mask | None:
    """Tokens with the same ID, an image's for example, see each other. None unless they are adjacent."""
    if ids.shape != (batch.rows, batch.length):
        return None
    slots = torch.arange(ids.numel(), device="cpu")
    groups = torch.where(ids.flatten() < 0, -1 - slots, ids.flatten() * batch.rows + slots // batch.length)
    runs, sizes = groups.unique_consecutive(return_counts=True)
    if len(runs.unique()) < len(runs):
        return None
    blocks = Mask.documents(sizes.tolist(), causal=False)
    return Mask(blocks.start[batch.slots], blocks.stop[batch.slots])
