"""Choosing the documents that are packed together: a *window* of a few thousand rows, from all sources.

All sources run on one clock, which counts the tokens of the mix. A piece is *due* when its source would otherwise fall
behind its share. A window holds all that is due before its end, and it ends with a source's epoch where one is near.

clock                0         window 0         |   window 1    |
source 0, share 3/4  aaaa bbbbbbbb cc ddddd eeee ff ggggggggg hh|      the end of an epoch
source 1, share 1/4  x   x   x   y   y   z   z   w   w   v   v
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringspan.training.packing.pieces import PieceTable
from ringspan.training.packing.sources import Cursor, ShuffledSource, seed_of

# In rows. A window's last row is half empty on average, and more rows give each gap more pieces to choose from.
_FEWEST_ROWS, _MOST_ROWS = 128, 4096
_MOST_DOCUMENTS = 1 << 17  # where rows are long and documents short, this keeps a window quick to pack
_FEWEST_CROWDED_ROWS = 8  # in place of `_FEWEST_ROWS`, where a row holds thousands of documents


@dataclass(frozen=True)
class _Ahead:
    """The pieces that follow a source's cursor."""

    pieces: PieceTable
    due: Tensor
    offsets: Tensor  # of each piece in its document
    epoch_ends: set[int]  # on the clock


def next_window(
    sources: Sequence[ShuffledSource],
    shares: Sequence[float],
    cursors: Sequence[Cursor],
    length: int,
    seed: int,
    may_shrink: bool = True,
) -> tuple[PieceTable, list[Cursor]]:
    """The window's pieces, each source's in its shuffled order, and the cursors after them."""
    used = [number for number, share in enumerate(shares) if share]
    now = min(round(cursors[number].drawn / shares[number]) for number in used)
    documents_per_token = math.fsum(shares[each] * sources[each].entries / sources[each].epoch_tokens for each in used)
    fewest, usual = _window_tokens(documents_per_token, length, may_shrink)
    shortest_epoch = min(sources[number].epoch_tokens / shares[number] for number in used)
    # Looking half a window further keeps the last window of an epoch from being small.
    horizon = now + round(min(1.5 * usual, fewest + 2 * shortest_epoch))
    ahead = [_look_ahead(sources[each], each, shares[each], cursors[each], horizon, length, seed) for each in used]

    ends = [each.epoch_ends for each in ahead]
    far_enough = {end for end in set.union(*ends) if end >= now + fewest}
    end = min(far_enough | set.intersection(*ends), default=min(now + usual, horizon))

    parts, after = [], list(cursors)
    for number, each in zip(used, ahead, strict=True):
        parts.append(part := each.pieces[each.due < end])
        count, drawn = len(part), cursors[number].drawn + int(part.size.sum())
        after[number] = Cursor(int(each.pieces.entry[count]), int(each.offsets[count]), drawn)
    return PieceTable.joined(parts), after


def _window_tokens(documents_per_token: float, length: int, may_shrink: bool) -> tuple[int, int]:
    """The fewest that a window has if it ends with one source's epoch, and the usual number."""
    tokens, fewest = _MOST_DOCUMENTS / documents_per_token, _FEWEST_ROWS * length
    if may_shrink and tokens < fewest:  # the usual rows would hold too many documents, at about 500 bytes each
        fewest = max(int(tokens / length / 2), _FEWEST_CROWDED_ROWS) * length
        return fewest, 2 * fewest - length // 32  # the last piece reaches beyond the end, and should open no row
    return fewest, round(min(max(tokens, 2 * fewest), _MOST_ROWS * length))


def _look_ahead(
    source: ShuffledSource, number: int, share: float, cursor: Cursor, horizon: int, length: int, seed: int
) -> _Ahead:
    """Up to the first piece that is due after `horizon`, so that the window always has a piece to stop at."""
    tokens = max(0, math.ceil(horizon * share) - cursor.drawn) + 2 * length
    key = seed_of(seed, number)
    starts = sizes = torch.empty(0, dtype=torch.long)
    while (missing := tokens + cursor.offset - int(sizes.sum())) > 0:
        # A little more than the mean length calls for. Growing by an eighth keeps the rounds few where that misleads.
        expected = 1.05 * min(missing, tokens) * source.entries / source.epoch_tokens
        more = source.shuffled(cursor.entry + len(sizes), max(math.ceil(expected), len(sizes) // 8) + 2, key)
        starts, sizes = torch.cat([starts, more[0]]), torch.cat([sizes, more[1]])
    entries, unread = cursor.entry + torch.arange(len(sizes)), torch.cat([sizes[:1] - cursor.offset, sizes[1:]])
    # Of a huge document, only the rows that may be needed are listed.
    needed_rows = -(-(tokens - unread.cumsum(0) + unread).clamp(min=0) // length)
    documents = PieceTable(torch.full_like(entries, number), entries, sizes, starts, sizes)
    pieces = documents.parts(torch.arange(len(sizes)), sizes - unread, unread.minimum(needed_rows * length)).cut(length)
    offsets = pieces.start - starts[pieces.entry - cursor.entry]
    due = ((cursor.drawn + pieces.size.cumsum(0) - pieces.size).double() / share).clamp(max=2.0**62).round().long()
    opens_epoch = (pieces.entry % source.entries == 0) & (offsets == 0) & (pieces.entry > cursor.entry)
    return _Ahead(pieces, due, offsets, set(due[opens_epoch & (due <= horizon)].tolist()))
