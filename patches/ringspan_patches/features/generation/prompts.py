"""The distinct prompts of a batch, and where the prefill has their tokens."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ringspan.comm.collectives import all_to_all, gather_tokens
from ringspan.schedule.layout import runs_of
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.shard import Shard


def first_equal_rows(tokens: Tensor, others: Sequence[Tensor | Sequence[Tensor]]) -> Tensor:
    """[rows]: for each row, the first one that equals it in all of these, which are indexed by row."""
    tensors = tokens, *others
    candidates: dict[float, list[int]] = defaultdict(list)  # by a sum, so that few rows are compared in full
    firsts = []
    for row, total in enumerate(tokens.flatten(1).sum(1).tolist()):
        equal = (other for other in candidates[total] if all(x[row].equal(x[other]) for x in tensors))
        firsts.append(next(equal, row))
        if firsts[-1] == row:
            candidates[total].append(row)
    return torch.tensor(firsts, device="cpu")


class Prompts:
    """A row that repeats an earlier one is all padding to the shard, so no rank has any of its tokens.

    row 0   . a b c      firsts   0     the shard's batch   . a b c      rows of prompt 0:  0, 2
    row 1   d e f g               1                         d e f g      rows of prompt 1:  1
    row 2   . a b c               0                         . . . .
    """

    def __init__(self, shard: Shard, firsts: Tensor) -> None:
        self.shard, self.length = shard, shard.batch.length
        self._own_rows, of_row = firsts.unique(return_inverse=True)
        self.of_row = to_device(of_row, shard.device)  # [rows]: each one's prompt
        self.firsts = to_device(firsts, shard.device)
        self.rows: list[list[int]] = [(firsts == row).nonzero()[:, 0].tolist() for row in self._own_rows]
        self.first_columns: list[int] = shard.batch.real.byte().argmax(1)[self._own_rows].tolist()  # after the padding
        self._last: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def columns(self, slots: Tensor) -> list[Tensor]:
        """Rising slots of the batch, as the columns that they are in each prompt."""
        edges = torch.searchsorted(slots, self._own_rows[1:] * self.length)
        return list((slots % self.length).tensor_split(edges))

    def last_tokens(self, local: Tensor, count: int) -> Tensor:
        """From [local tokens, ...] to [rows, count, ...] on every rank: each row's end, with zeros at padding."""
        shard, held = self.shard, self._in_last_columns(count)
        places = [slots // self.length * count + slots % self.length - (self.length - count) for _, slots in held]
        places = [to_device(place, shard.device) for place in places]
        mine = local[to_device(held[shard.transport.rank][0], shard.device)]
        whole = gather_tokens(mine, places, shard.batch.rows * count, shard.transport)
        return whole.unflatten(0, (-1, count))[self.firsts]

    def _in_last_columns(self, count: int) -> list[tuple[Tensor, Tensor]]:
        """For each rank: which of its local tokens are in the last `count` columns, and their slots."""
        if count not in self._last:
            shard = self.shard
            held = (shard.slots_of(runs_of(shard.layout, rank)).expanded() for rank in range(shard.layout.cp))
            self._last[count] = [
                (tokens := (slots % self.length >= self.length - count).nonzero()[:, 0], slots[tokens])
                for slots in held
            ]
        return self._last[count]

    def dealer(self, count: int) -> "Dealer":
        return Dealer(self.shard, self._in_last_columns(count))


class Dealer:
    """Deals the prompts' last columns to the ranks in turn. The zigzag has them all on one rank, or on a few.

    column         0 1 2 3 4 5 6 7
    prefill        0 0 1 1 1 1 0 0
    window of 3    . . . . . . 0 1      and the next token goes to rank 0
    """

    def __init__(self, shard: Shard, held: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._transport = transport = shard.transport
        tokens, _ = held[transport.rank]
        owners = [slots % shard.batch.length % transport.size for _, slots in held]
        self._sent = [to_device(tokens[owners[transport.rank] == rank], shard.device) for rank in range(transport.size)]
        arriving = [slots[owner == transport.rank] for (_, slots), owner in zip(held, owners, strict=True)]
        self._counts = list(map(len, arriving))
        self.slots, order = torch.cat(arriving).sort()  # those that this rank ends up with
        self._order = to_device(order, shard.device)

    def __call__(self, local: Tensor) -> Tensor:
        """From [local tokens, ...] to [self.slots, ...]."""
        shapes = [(count, *local.shape[1:]) for count in self._counts]
        return torch.cat(all_to_all([local[tokens] for tokens in self._sent], shapes, self._transport))[self._order]
