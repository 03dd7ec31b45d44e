"""Reading rows from the files, as a causal language model's keywords.

tokens          a  a  a  b  b  .  .         . is padding
position_ids    0  1  2  0  1  0  1
labels          -  a  a  -  b  -  -
seq_idx         0  0  0  1  1  2  2
is_padding      0  0  0  0  0  1  1
cu_seq_lens_q   0        3     5     7
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.nn.loss import IGNORED
from ringspan.training.documents import Documents
from ringspan.training.packing.sources import Piece, Row, Source

_PADDING = -1  # in place of a source
_LONGEST_PADDING = 256  # a plain model attends within each stretch of it, as within a document


def make_batch(sources: Sequence[Source], rows: Sequence[Row], length: int, marked: bool) -> dict[str, Any]:
    """On the host. Unless it is `marked`, the rows must be full, and only positions tell the documents apart."""
    pieces = [piece for row in rows for piece in (*row, *_padding(length - sum(piece.size for piece in row)))]
    sizes = torch.tensor([piece.size for piece in pieces])
    edges = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    positions = torch.arange(len(rows) * length) - edges[:-1].repeat_interleave(sizes)
    source_of = torch.tensor([piece.source for piece in pieces]).repeat_interleave(sizes)

    def read(reader: Callable[[Documents, Iterable[tuple[int, int]]], Tensor], dtype: torch.dtype) -> Tensor:
        values = torch.zeros_like(positions, dtype=dtype)
        for number in {piece.source for piece in pieces} - {_PADDING}:
            values[source_of == number] = reader(sources[number].documents, _stretches(pieces, number))
        return values

    ids, is_target = read(Documents.read, torch.long), read(Documents.read_mask, torch.bool) & (positions > 0)
    tokenwise = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(~is_target, IGNORED)}
    if marked:
        # With an attention_mask, a plain model would let the documents of a row see each other. It ignores this name.
        tokenwise["is_padding"] = source_of == _PADDING
        tokenwise["seq_idx"] = torch.repeat_interleave(sizes).int()  # for a plain model's convolutions and Mamba layers
    batch: dict[str, Any] = {name: values.view(len(rows), length) for name, values in tokenwise.items()}
    if marked:  # positions restart no recurrence, and flash attention reads these four only if it gets them all
        batch |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges.int())
        batch |= dict.fromkeys(("max_length_q", "max_length_k"), int(sizes.max()))
    return batch


def count_targets(sources: Sequence[Source], rows: Sequence[Row]) -> int:
    """No piece's first token is one, because nothing comes before it. No token is read, only stored masks."""
    pieces, count = [piece for row in rows for piece in row], 0
    for number, source in enumerate(sources):
        later = [(start + 1, size - 1) for start, size in _stretches(pieces, number)]
        count += source.documents.count_targets(later)
    return count


def _stretches(pieces: Sequence[Piece], source: int) -> list[tuple[int, int]]:
    return [(piece.start, piece.size) for piece in pieces if piece.source == source]


def _padding(tokens: int) -> list[Piece]:
    return [Piece(_PADDING, 0, min(left, _LONGEST_PADDING)) for left in range(tokens, 0, -_LONGEST_PADDING)]
