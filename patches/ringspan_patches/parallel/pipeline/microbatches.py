"""Splitting a step's batch into micro-batches that share one count of targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan_patches.model.batch import tokens_of, with_padding_mask
from ringspan_patches.model.targets import check_labels, read_targets

Inputs = Mapping[str, Any]


def microbatches(batch: Inputs | Sequence[Inputs], count: int, vocabulary: int) -> list[dict[str, Any]]:
    """Their losses add up to the whole batch's. A sequence is taken as split already."""
    parts = _split(batch, count) if isinstance(batch, Mapping) else list(batch)
    if len(parts) != count:
        raise ValueError(f"The step got {len(parts)} micro-batches, but the pipeline has microbatches={count}.")
    parts = [with_padding_mask(part) for part in parts]
    total = sum(_count_targets(part, vocabulary) for part in parts)
    return [{"num_items_in_batch": total, **part} for part in parts]


def _split(batch: Inputs, count: int) -> list[Inputs]:
    rows, length = tokens_of(batch).shape[:2]
    if rows % count:
        raise ValueError(f"microbatches={count} does not divide the batch's {rows} sequences. Change either number.")

    def part(name: str, value: Any, start: int, stop: int) -> Any:
        if name.startswith("cu_seq_lens") and value is not None:
            if (edges := torch.as_tensor(value)).max() != rows * length:
                raise ValueError(f"{name} must rise from 0 to the batch's {rows * length} tokens, but is {edges}.")
            return edges.clamp(start * length, stop * length).unique_consecutive() - start * length
        if not isinstance(value, Tensor) or value.ndim == 0 or (name == "position_ids" and len(value) == 1):
            return value
        if len(value) != rows:
            raise ValueError(f"{name} is {list(value.shape)}, but the batch has {rows} sequences.")
        return value[start:stop]

    size = rows // count
    return [{name: part(name, x, start, start + size) for name, x in batch.items()} for start in range(0, rows, size)]


def _count_targets(inputs: Inputs, vocabulary: int) -> int:
    """It also checks the labels, which otherwise only the last stage would look at."""
    if inputs.get("input_ids") is None or inputs.get("labels") is None:
        raise ValueError(f"A pipeline step needs input_ids and labels, but the batch has {sorted(inputs)}.")
    check_labels(inputs)
    return int(read_targets(inputs, vocabulary).count)
