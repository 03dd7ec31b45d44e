"""Reading a whole batch: its real tokens, their positions, and where its documents start."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan_patches.model.documents import PlainModel, document_starts

# What a model does when it is given no positions: (token IDs or embeddings, bool mask) to positions.
PositionRule = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows are read as one stream of `rows` x `length` slots. All tensors are on the host.

    row 0    a a a b b b      slots         0 1 2 3 4 5 6 7 8 9
    row 1    c c c c . .      doc_lengths   3, 3, 4
    """

    rows: int
    length: int
    slots: Tensor  # [tokens], those that are not padding
    doc_lengths: list[int]
    positions: Tensor  # [rows, length], or [axes, rows, length] beside images
    packed: bool
    real: Tensor  # [rows, length], false at padding
    spans: list[int]  # as in transformers, a recurrence restarts at rows and cu_seq_lens, not at position resets

    @property
    def padded(self) -> bool:
        return len(self.slots) < self.rows * self.length

    @property
    def packed_by_positions_alone(self) -> bool:
        return len(self.doc_lengths) > len(self.spans)

    @property
    def padded_in_front(self) -> bool:
        return bool((self.real.any(1) & ~self.real[:, 0]).any())

    @property
    def padded_inside(self) -> bool:
        return bool(((self.real[:, 1:] & ~self.real[:, :-1]).sum(1) + self.real[:, 0] > 1).any())


def tokens_of(inputs: Mapping[str, Any]) -> Tensor:
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    tokens = embeddings if ids is None else ids
    if not isinstance(tokens, Tensor) or tokens.ndim != (3 if ids is None else 2) or not tokens.numel():
        found = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise ValueError(f"Pass input_ids as [rows, length] or inputs_embeds as [rows, length, width], not {found}.")
    return tokens


def check_ids(name: str, ids: Tensor, vocabulary: int) -> None:
    """Only the rank that holds a bad ID would fail on it, and leave the others waiting."""
    if not ids.is_meta and len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"{name} holds {int(outside[0])}, outside the vocabulary of {vocabulary}. Check the tokenizer."
        )


def read_batch(inputs: Mapping[str, Any], padding: Any, default_positions: PositionRule, plain: PlainModel) -> Batch:
    """`padding` is the caller's attention mask. Stated boundaries go before those that the positions imply."""
    tokens = tokens_of(inputs)
    rows, length = tokens.shape[:2]
    real = torch.ones(rows, length, dtype=torch.bool, device="cpu") if padding is None else _real(padding, rows, length)
    starts = torch.zeros_like(real)
    boundaries = inputs.get("cu_seq_lens_q")
    if boundaries is not None:
        starts.view(-1)[_checked_boundaries(inputs, rows * length)] = True
    elif inputs.get("seq_idx") is not None:
        starts[:, 1:] = inputs["seq_idx"].cpu().diff() != 0
    starts[:, 0] = True
    slots = real.flatten().nonzero()[:, 0]
    spans = _lengths(starts, slots)

    if inputs.get("position_ids") is None:
        positions = default_positions(tokens, real)
        columns = torch.arange(length, device="cpu")
        positions = positions - (columns * starts).cummax(1).values
    else:
        positions = _checked_positions(inputs["position_ids"], rows, length)
        if boundaries is None:
            starts |= document_starts(positions, None if padding is None else real, plain)

    return Batch(rows, length, slots, _lengths(starts, slots), positions, bool(starts[:, 1:].any()), real, spans)


def _lengths(starts: Tensor, slots: Tensor) -> list[int]:
    return starts.flatten().cumsum(0)[slots].unique_consecutive(return_counts=True)[1].tolist()


def _real(padding: Any, rows: int, length: int) -> Tensor:
    if not isinstance(padding, Tensor) or padding.ndim != 2:
        kind = f"A {padding.ndim}-D" if isinstance(padding, Tensor) else "A ready-made"
        raise UnsupportedError(
            f"{kind} attention_mask cannot be sharded. Pass a [rows, length] padding mask, "
            "or mark packed documents with position_ids or cu_seq_lens_q."
        )
    if padding.shape != (rows, length):
        raise ValueError(f"attention_mask is {list(padding.shape)}, but the tokens are {[rows, length]}.")
    if not (real := padding.cpu().bool()).any():
        raise ValueError("attention_mask hides every token of the batch. It must be 1 at real tokens.")
    return real


def _checked_positions(positions: Tensor, rows: int, length: int) -> Tensor:
    if positions.ndim not in (2, 3) or positions.shape[-1] != length or positions.shape[-2] not in (1, rows):
        raise ValueError(f"position_ids is {list(positions.shape)}, but the tokens are {[rows, length]}.")
    return positions.cpu().expand(*positions.shape[:-2], rows, length)


def _checked_boundaries(inputs: Mapping[str, Any], slots: int) -> Tensor:
    edges = torch.as_tensor(inputs["cu_seq_lens_q"]).cpu().long().flatten()
    key_edges = inputs.get("cu_seq_lens_k")
    if key_edges is not None and torch.as_tensor(key_edges).flatten().tolist() != edges.tolist():
        raise UnsupportedError(
            "cu_seq_lens_q and cu_seq_lens_k differ, but the ring is self-attention. Make them equal."
        )
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != slots or (edges.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {slots} tokens, but is {edges}.")
    return edges[edges < slots]
