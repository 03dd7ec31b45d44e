"""Putting pieces, none longer than a row, into few rows. Only their sizes are known here."""

from bisect import bisect_left, insort

from torch import Tensor

_GOOD_ENOUGH = 0.01  # the share of padding at which the search ends


def pack(sizes: Tensor, length: int) -> list[list[int]]:
    """The pieces of each row, by their index in `sizes`.

    Sorting packs tightest, but it also fills a row with documents that are all alike. So at first only the long pieces
    are sorted, and the short ones keep their shuffled order.
    """
    listed, total = sizes.tolist(), int(sizes.sum())
    enough = max(-(-total // length), total / length / (1 - _GOOD_ENOUGH))
    tries = []
    for shortest_sorted in length // 4, length // 32, 0:
        order = sizes.clamp(min=shortest_sorted).argsort(descending=True, stable=True)
        tries.append(_best_fit(listed, order.tolist(), length))
        if len(tries[-1]) <= enough:
            break
    return min(tries, key=len)


def fewest_rows(sizes: Tensor, length: int) -> int:
    """A number of rows that no packing of these pieces can go below (Fekete and Schepers' bounds)."""
    sizes, counts = sizes.unique(return_counts=True)
    bounds = []
    # Nothing of at least `small` fits beside a piece that leaves less than that, so this piece counts as a whole row.
    for small in [0, *(length * step // 128 for step in range(1, 65))]:
        kept = sizes.masked_fill(sizes > length - small, length).masked_fill(sizes < small, 0)
        bounds.append(-(-int((kept * counts).sum()) // length))
        # A row holds at most k pieces that are longer than 1 / (k + 1) of it, so each of them counts as 1 / k.
        for k in range(1, 9):
            parts = ((k + 1) * kept - 1).clamp(min=0) // length
            bounds.append(-(-int((parts * counts).sum()) // k))
    return max(bounds)


def _best_fit(sizes: list[int], order: list[int], length: int) -> list[list[int]]:
    """Each piece goes into the row with the least room that holds it, or else opens a row."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, row), in rising order
    for piece in order:
        size = sizes[piece]
        if (place := bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(piece)
        if room > size:
            insort(rooms, (room - size, row))
    return rows
