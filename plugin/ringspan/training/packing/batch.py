"""Reading rows from the files, as a causal language model's keywords.

tokens          a  a  a  b  b  .  .         . is padding
position_ids    0  1  2  0  1  0  1
labels          -  a  a  -  b  -  -
seq_idx         0  0  0  1  1  2  2
is_padding      0  0  0  0  0  1  1
cu_seq_lens_q   0        3     5     7
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ringspan.nn.loss import IGNORED
from ringspan.training.packing.sources import DocumentPiece, Row, ShuffledSource

_PADDING = -1  # in place of a source
_LONGEST_PADDING = 256  # a plain model attends within each stretch of it, as within a document


def make_batch(sources: Sequence[ShuffledSource], rows: Sequence[Row], length: int, padded: bool) -> dict[str, Any]:
    """Read packed sequences into a batch on the host. Unless it is `padded`, they must be full."""
    pieces = [piece for row in rows for piece in (*row, *_padding(length - sum(piece.size for piece in row)))]
    owners, sizes = np.array([piece.source for piece in pieces]), np.array([piece.size for piece in pieces], np.int64)
    edges = np.concatenate([[0], sizes.cumsum()])
    positions = np.arange(len(rows) * length)
    positions -= edges[:-1].repeat(sizes)

    ids, is_target = np.zeros_like(positions), np.zeros_like(positions, bool)
    for number in set(owners.tolist()) - {_PADDING}:
        documents, stretches = sources[number].documents, _stretches(pieces, number)
        slots = slice(None) if len(stretches) == len(pieces) else (owners == number).repeat(sizes)
        ids[slots], is_target[slots] = documents.read(stretches).numpy(), documents.read_mask(stretches).numpy()
    is_target[edges[:-1]] = False

    tokenwise = {"input_ids": ids, "position_ids": positions, "labels": np.where(is_target, ids, IGNORED)}
    if padded:
        # With an attention_mask, a plain model would let the documents of a row see each other. It ignores this name.
        tokenwise["is_padding"] = (owners == _PADDING).repeat(sizes)
    # Positions restart no recurrence. Convolutions and Mamba layers read this, and linear attention reads the edges.
    tokenwise["seq_idx"] = np.arange(len(pieces), dtype=np.int32).repeat(sizes)
    return (
        {name: torch.from_numpy(values).view(len(rows), length) for name, values in tokenwise.items()}
        | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(edges).int())
        | dict.fromkeys(("max_length_q", "max_length_k"), int(sizes.max()))  # flash attention needs all four
    )


def count_targets(sources: Sequence[ShuffledSource], rows: Sequence[Row]) -> int:
    """Count the tokens that the loss predicts, from stored masks alone. A piece's first token is never one."""
    pieces, count = [piece for row in rows for piece in row], 0
    for number, source in enumerate(sources):
        later = [(start + 1, size - 1) for start, size in _stretches(pieces, number)]
        count += source.documents.count_targets(later)
    return count


def _stretches(pieces: Sequence[DocumentPiece], source: int) -> list[tuple[int, int]]:
    return [(piece.start, piece.size) for piece in pieces if piece.source == source]


def _padding(tokens: int) -> list[DocumentPiece]:
    return [DocumentPiece(_PADDING, 0, min(left, _LONGEST_PADDING)) for left in range(tokens, 0, -_LONGEST_PADDING)]
