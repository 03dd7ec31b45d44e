"""Dealing a step's rows to the replicas, so that they finish together. Each gets the same number of rows.

Rows differ only in their attention, whose work is the pairs of a query and a key that it sees. FSDP makes all replicas
wait in every micro-batch, so each runs its rows from the heaviest down, and rows of like cost run side by side.

costs of the rows   9 8 6 5 2 1         replica 0    9 5 2    = 16
                                        replica 1    8 6 1    = 15
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ringspan.training.packing.sources import Row

_CLOSE_ENOUGH = 1.02  # times the mean work. Further swaps would only part rows of like cost.
_TOO_SLOW = 1.1  # above this, a small step is searched through
_SEARCHED_ROWS, _SEARCH_MOVES = 32, 50_000

Size = TypeVar("Size", int, Tensor)
Hands = list[list[int]]  # each replica's rows, by their index


def pairs_in(size: Size) -> Size:
    return size * (size + 1) // 2


def attention_work(row: Row) -> int:
    return sum(pairs_in(piece.size) for piece in row)


def deal(costs: Sequence[int], replicas: int) -> Hands:
    """Each replica's rows, the heaviest first. All ranks compute the same, because the arithmetic is on integers."""
    order = sorted(range(len(costs)), key=lambda row: -costs[row])
    mean, share = sum(costs) / replicas, len(costs) // replicas
    # Whoever gets the heaviest row has at least that and the lightest ones.
    unavoidable = sum(costs[row] for row in [order[0], *order[len(order) - share + 1 :]])
    hands = _swapped(costs, _dealt_in_rounds(costs, order, replicas), max(_CLOSE_ENOUGH * mean, unavoidable))
    if len(costs) <= _SEARCHED_ROWS:
        hands = _Search(costs, order, hands, max(_TOO_SLOW * mean, unavoidable)).best
    return [sorted(hand, key=lambda row: -costs[row]) for hand in hands]


def _load(costs: Sequence[int], hand: list[int]) -> int:
    return sum(costs[row] for row in hand)


def _dealt_in_rounds(costs: Sequence[int], order: list[int], replicas: int) -> Hands:
    """In each round, the replica with the least work so far gets the heaviest row."""
    hands: Hands = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for first in range(0, len(order), replicas):
        for replica, row in zip(sorted(range(replicas), key=loads.__getitem__), order[first:], strict=False):
            hands[replica].append(row)
            loads[replica] += costs[row]
    return hands


def _swapped(costs: Sequence[int], hands: Hands, goal: float) -> Hands:
    """Trade rows of the slowest replica for lighter ones, until it is at the goal or no trade helps."""
    rows, cost_of = torch.tensor(hands), torch.tensor(costs)  # [replicas, share], [rows]
    for _ in costs:
        held = cost_of[rows]
        loads = held.sum(1)
        slowest = int(loads.argmax())
        if int(loads[slowest]) <= goal:
            break
        moved = held[slowest][:, None, None] - held  # [its row, the other replica, the other's row]
        slower_of_the_two = torch.maximum(loads[slowest] - moved, loads[:, None] + moved)
        if slower_of_the_two.min() >= loads[slowest]:
            break
        mine, theirs = divmod(int(slower_of_the_two.argmin()), len(costs))
        pair = [slowest * rows.shape[1] + mine, theirs]
        rows.view(-1)[pair] = rows.view(-1)[pair[::-1]]
    return rows.tolist()


class _Search:
    """Tries all deals that could beat `hands`, until one is at the goal or the moves run out."""

    def __init__(self, costs: Sequence[int], order: list[int], hands: Hands, goal: float) -> None:
        self._costs, self._order, self._goal, self._moves = costs, order, goal, _SEARCH_MOVES
        self.best, self._best_load = hands, max(_load(costs, hand) for hand in hands)
        self._share = len(hands[0])
        self._lightest = [_load(costs, order[len(order) - count :]) for count in range(self._share)]  # by their count
        self._place(0, [[] for _ in hands], [0] * len(hands))

    def _place(self, placed: int, hands: Hands, loads: list[int]) -> None:
        if placed == len(self._order):
            if max(loads) < self._best_load:
                self.best, self._best_load = [list(hand) for hand in hands], max(loads)
            return
        row, tried = self._order[placed], set()
        for replica in sorted(range(len(hands)), key=loads.__getitem__):
            if self._best_load <= self._goal or self._moves <= 0:
                return
            hand, load = hands[replica], loads[replica]
            room = self._share - len(hand)
            if not room or (load, room) in tried:
                continue
            tried.add((load, room))
            self._moves -= 1
            if load + self._costs[row] + self._lightest[room - 1] < self._best_load:
                hand.append(row)
                loads[replica] += self._costs[row]
                self._place(placed + 1, hands, loads)
                hand.pop()
                loads[replica] = load
