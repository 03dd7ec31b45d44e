"""Putting pieces, none longer than a row, into few rows. Only their sizes are known here."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence

from torch import Tensor

_GOOD_ENOUGH = 0.01  # the share of padding at which the search ends
_PAIRS_TRIED = 64

Method = Callable[[Tensor, int], list[list[int]]]  # from the sizes and a row's length to the rows


def pack(sizes: Tensor, length: int, methods: Sequence[Method]) -> list[list[int]]:
    """The pieces of each row, by their index in `sizes`. The methods are tried until one is good enough."""
    total = int(sizes.sum())
    enough = max(-(-total // length), total / length / (1 - _GOOD_ENOUGH))
    tried = []
    for method in methods:
        tried.append(method(sizes, length))
        if len(tried[-1]) <= enough:
            break
    return min(tried, key=len)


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


def best_fit(sizes: Tensor, length: int, sorted_from: float = 1 / 4) -> list[list[int]]:
    """Each piece goes into the row with the least room that holds it, or else opens a row.

    Pieces below the share `sorted_from` of a row stay shuffled, as sorting would fill a row with documents that are all
    alike. On web pages in rows of 32,768, sorting them saves no padding, and puts 200 into some rows in place of 50.
    """
    order = sizes.clamp(min=int(length * sorted_from)).argsort(descending=True, stable=True)
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, row), in rising order
    for piece, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(piece)
        if room > size:
            insort(rooms, (room - size, row))
    return rows


def closed_by_pairs(sizes: Tensor, length: int) -> list[list[int]]:
    """Where no piece is short, best fit leaves gaps that nothing fills. Here the two that fit best close each row.

    On even lengths near 5,000 in rows of 32,768, that leaves 1.77% of padding in place of 5.75%. It is slower.
    """
    ordered, order = sizes.sort(stable=True)
    left, pieces, rows = ordered.tolist(), order.tolist(), []
    while left:
        room, row, places = length, [], [len(left) - 1]
        while places:
            for place in places:
                room -= left.pop(place)
                row.append(pieces.pop(place))
            places = _next_places(left, room)
        rows.append(row)
    return rows


def _next_places(left: list[int], room: int) -> list[int]:
    """Which of the rising sizes in `left` go into `room` next, the last first. None does if none fits."""
    if not (fitting := bisect_right(left, room)):
        return []
    median = left[len(left) // 2]
    if room >= 2.5 * median:  # too early to close the row, so leave about the room that a usual pair needs
        return [max(len(left) // 2, bisect_right(left, room - 2 * median) - 1)]
    best, filled = [fitting - 1], left[fitting - 1]
    halves = bisect_right(left, room // 2)
    for shorter in range(halves - 1, -1, -(halves // _PAIRS_TRIED + 1)):
        longer = bisect_right(left, room - left[shorter]) - 1
        if longer > shorter and left[shorter] + left[longer] > filled:
            best, filled = [longer, shorter], left[shorter] + left[longer]
    return best
