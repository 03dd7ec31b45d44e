"""What a sample of rows holds, in words: a histogram of positions, the padding and the mix."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ringspan.training.packing.best_fit import fewest_rows
from ringspan.training.packing.sources import Row, ShuffledSource

_BINS, _BAR = 8, 40
_MUCH_PADDING = 0.02


def report(
    rows: Sequence[Row], length: int, packing: str, sources: Sequence[ShuffledSource], shares: Sequence[float]
) -> str:
    sizes = torch.tensor([piece.size for row in rows for piece in row])
    title = f"positions in a sample of {len(rows):,} sequences of {length:,} tokens, with packing={packing!r}:"
    return "\n".join([title, *_histogram(sizes, length), *_padding(sizes, len(rows), length), *_mix(sources, shares)])


def _histogram(sizes: Tensor, length: int) -> list[str]:
    """The share of the tokens at each range of positions, counted from the start of their document or piece."""
    bins = list(pairwise(sorted({length * step // _BINS for step in range(_BINS + 1)})))
    counts = [int((sizes.clamp(low, high) - low).sum()) for low, high in bins]
    width = len(f"{length - 1:,}")
    return [
        f"  {low:>{width},} to {high - 1:>{width},} {count / sum(counts):6.1%} "
        f"{'#' * math.ceil(_BAR * count / max(counts))}".rstrip()
        for (low, high), count in zip(bins, counts, strict=True)
    ]


def _padding(sizes: Tensor, rows: int, length: int) -> list[str]:
    tokens = int(sizes.sum())
    waste = 1 - tokens / (rows * length)
    lines = [f"padding: {waste:.2%} of all tokens"]
    if waste >= _MUCH_PADDING:
        least = 1 - tokens / (fewest_rows(sizes, length) * length)
        if least >= _MUCH_PADDING:
            lines.append(
                f"  These documents cannot fill such sequences: uncut, no packing wastes less than {least:.2%}."
            )
        lines.append('  To waste less, add short documents, change the length, or use packing="cut".')
    return lines


def _mix(sources: Sequence[ShuffledSource], shares: Sequence[float]) -> list[str]:
    lines = []
    for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
        documents = source.documents
        line = f"source {number}: {share:.1%} of the tokens, from {documents.count:,} documents"
        line += f" with {documents.tokens:,} tokens"
        if source.upsample:
            line += f", upsampled to {source.epoch_tokens:,.0f}"
        if share and len(sources) > 1:
            line += f"; one epoch in {source.epoch_tokens / share:,.0f} tokens of the mix"
        lines.append(line)
    return lines
