"""The last resort against padding. A document longer than a row is cut anyway, so its remainder may be cut again.

before    |a a a a a|b b b b b|a a a . .|b b b . .|c c c c .|        a and b have 8 tokens each
after     |a a a a a|b b b b b|b b b a a|c c c c a|

On 20 books in rows of 32,768, that leaves 1.7% of padding in place of 3.6%.
"""

import torch

from ringspan.training.packing.pieces import PieceTable

_MOST_PADDING = 0.015


def spread_remainders(pieces: PieceTable, rows: list[list[int]], length: int) -> tuple[PieceTable, list[list[int]]]:
    """Empty the emptiest rows that hold only remainders into the widest gaps, until little padding is left."""
    sizes, total = pieces.size.tolist(), int(pieces.size.sum())
    surplus = len(rows) - max(-(-total // length), int(total / length / (1 - _MOST_PADDING)))
    if surplus <= 0:
        return pieces, rows
    may_be_cut = ((pieces.document_size > length) & (pieces.size < length)).tolist()
    rows = sorted(rows, key=lambda row: sum(sizes[piece] for piece in row))
    emptied = set([number for number, row in enumerate(rows) if all(may_be_cut[piece] for piece in row)][:surplus])
    if not emptied:
        return pieces, rows
    kept = [list(row) for number, row in enumerate(rows) if number not in emptied]

    gaps = ((row, length - sum(sizes[piece] for piece in row)) for row in kept)
    row, room = next(gaps)
    parts: list[tuple[int, int, int]] = []  # (piece, tokens skipped, size)
    for piece in (piece for number in sorted(emptied) for piece in rows[number]):
        skipped = 0
        while skipped < sizes[piece]:
            if not room:
                row, room = next(gaps)
            size = min(room, sizes[piece] - skipped)
            row.append(len(pieces) + len(parts))
            parts.append((piece, skipped, size))
            skipped, room = skipped + size, room - size
    return PieceTable.joined([pieces, pieces.parts(*torch.tensor(parts).T)]), kept
