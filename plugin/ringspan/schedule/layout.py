"""Which tokens each rank holds.

Under a causal mask, late tokens see more keys than early ones. Zigzag gives each rank an early and
a late chunk of a document, so that all have the same work. Short documents stay whole on one rank:

    cp = 2    document   A A A A A A A A B B C C
              chunk      0 0 1 1 2 2 3 3
              rank       0 0 1 1 1 1 0 0 0 0 1 1
              runs       |2| |  4  | |  4  | |2|

A *run* is a stretch of consecutive tokens on one rank. A layout stores only its runs.
"""

import heapq
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringspan.schedule.ranges import expand_ranges

MAX_TOKENS = 2**31 - 1  # fused kernels count tokens in int32
_SPLIT = -1  # the home of a document that is spread over all ranks
_TOLERATED_IMBALANCE = 1.02  # the busiest rank over the mean
_LIMIT_DECAY = 0.8  # how fast the search lowers the length up to which documents stay whole


@dataclass(frozen=True, eq=False)
class Layout:
    """The row, cut into runs. A rank holds its runs in the row's order. `ringspan.Layout` adds `unshard`."""

    doc_lengths: tuple[int, ...]
    cp: int
    sizes: Tensor  # [runs], none empty
    owners: Tensor  # [runs], no two neighbours equal

    @classmethod
    def zigzag(cls, doc_lengths: Sequence[int], cp: int, *, split_all: bool = False) -> Self:
        """Cut a document into 2 x cp chunks, and give rank p chunks p and 2 x cp - 1 - p.

        Short documents of a packed row need no transfer at all if they stay on one rank, so they
        do, as far as tokens and work stay within 2% of even. No length needs padding.

        Args:
            doc_lengths: The tokens in each document of the row, in order: [S] for one document.
            cp: The number of ranks in the ring.
            split_all: Zigzag the short documents too.

        Returns:
            The layout, which is the same on every rank that passes the same arguments.

        Raises:
            ValueError: cp is below 1, a length is negative or no whole number, or the row does not
                have from 1 to 2**31 - 1 tokens.
        """
        docs = _checked_lengths(doc_lengths, cp)
        lengths = torch.tensor(docs, device="cpu")
        homes = torch.tensor([_SPLIT] * len(docs) if split_all else _choose_homes(docs, cp), device="cpu")
        is_split = homes == _SPLIT

        # A whole document is one run. A split one makes room for its chunks, which are then filled in.
        runs_per_document = torch.where(is_split, 2 * cp, 1)
        sizes, owners = lengths.repeat_interleave(runs_per_document), homes.repeat_interleave(runs_per_document)
        is_chunk = owners == _SPLIT
        sizes[is_chunk], owners[is_chunk] = _zigzag_chunks(lengths[is_split], cp)
        return cls._from_runs(docs, cp, sizes, owners)

    @classmethod
    def contiguous(cls, doc_lengths: Sequence[int], cp: int) -> Self:
        """Give rank p the p-th slice of the row. This is the baseline, which a causal mask leaves unbalanced.

        Args:
            doc_lengths: The tokens in each document of the row, in order: [S] for one document.
            cp: The number of ranks in the ring.

        Returns:
            The layout, in which the ranks' token counts differ by at most one.

        Raises:
            ValueError: For the same arguments as `zigzag`.
        """
        docs = _checked_lengths(doc_lengths, cp)
        edges = torch.arange(cp + 1, device="cpu") * sum(docs) // cp
        return cls._from_runs(docs, cp, edges.diff(), torch.arange(cp, device="cpu"))

    @classmethod
    def _from_runs(cls, docs: tuple[int, ...], cp: int, sizes: Tensor, owners: Tensor) -> Self:
        """Drop the empty runs, and join neighbours that have one owner."""
        has_tokens = sizes > 0
        owners, runs_joined = owners[has_tokens].unique_consecutive(return_counts=True)
        last_runs = runs_joined.cumsum(0) - 1
        stops = sizes[has_tokens].cumsum(0)[last_runs]
        return cls(docs, cp, stops.diff(prepend=stops.new_zeros(1)), owners)

    @property
    def starts(self) -> Tensor:
        """[runs]: the place in the row of each run's first token."""
        return self.sizes.cumsum(0) - self.sizes

    @property
    def counts(self) -> list[int]:
        """How many tokens each rank holds. The counts may differ, and may be zero."""
        return self.sizes.new_zeros(self.cp).index_add_(0, self.owners, self.sizes).tolist()

    def indices(self, rank: int) -> Tensor:
        """The tokens that a rank holds.

        Args:
            rank: The rank within the ring, from 0 to cp - 1.

        Returns:
            [local tokens], int64 on the CPU: each token's place in the row, in rising order.

        Raises:
            ValueError: The ring has no such rank.
        """
        if not 0 <= rank < self.cp:
            raise ValueError(f"A layout for cp={self.cp} has ranks 0 to {self.cp - 1}, not {rank}.")
        mine = self.owners == rank
        return expand_ranges(self.starts[mine], self.sizes[mine])

    def shard(self, whole: Tensor, rank: int, dim: int) -> Tensor:
        """Select a rank's tokens. This is differentiable, and does not communicate.

        Args:
            whole: A tensor that has all the row's tokens, on any device.
            rank: The rank within the ring, from 0 to cp - 1.
            dim: The axis of the tokens.

        Returns:
            A copy of `whole` in which axis `dim` has only the tokens of `indices(rank)`.

        Raises:
            ValueError: The ring has no such rank, or axis `dim` is not as long as the row.
        """
        if whole.shape[dim] != sum(self.doc_lengths):
            raise ValueError(f"The layout has {sum(self.doc_lengths)} tokens, but axis {dim} has {whole.shape[dim]}.")
        return whole.index_select(dim, self.indices(rank).to(whole.device))

    def merged(self, ranks: int) -> Self:
        """The layout that the ring sees under head parallelism.

        Args:
            ranks: How many consecutive ranks act as one. It must divide cp.

        Returns:
            A layout for cp / ranks, in which each rank holds the tokens of one such group.
        """
        return self._from_runs(self.doc_lengths, self.cp // ranks, self.sizes, self.owners // ranks)


def _checked_lengths(doc_lengths: Sequence[int], cp: int) -> tuple[int, ...]:
    if not isinstance(cp, int) or cp < 1:
        raise ValueError(f"cp must be a whole number of at least 1, not {cp!r}.")
    try:
        docs = tuple(map(operator.index, doc_lengths))
    except TypeError:
        raise ValueError("doc_lengths must be a list of whole numbers: [S] for one document.") from None
    if min(docs, default=0) < 0 or not 0 < sum(docs) <= MAX_TOKENS:
        raise ValueError(f"doc_lengths must not be negative, and must add up to between 1 and {MAX_TOKENS} tokens.")
    return docs


def _zigzag_chunks(lengths: Tensor, cp: int) -> tuple[Tensor, Tensor]:
    """The size and the owner of each chunk of these documents, both [documents x 2 cp], in the row's order."""
    chunks = 2 * cp
    # Turns go round the ranks twice: first for their early chunks, then for their late ones.
    turns = torch.arange(chunks, device="cpu")
    turn_of_chunk = torch.cat([turns[:cp], turns[cp:].flip(0)])

    # Tokens left over by the division go to one turn after another. Each document carries on where
    # the last one stopped, so that no rank gets the spare tokens of them all.
    lengths = lengths[:, None]
    tokens_before = lengths.cumsum(0) - lengths
    place_in_queue = (turns - tokens_before) % chunks  # [documents, turns]
    sizes = lengths // chunks + (place_in_queue < lengths % chunks)
    return sizes[:, turn_of_chunk].flatten(), (turn_of_chunk % cp).repeat(len(lengths))


def _choose_homes(lengths: Sequence[int], cp: int) -> list[int]:
    """A rank for each document that stays whole, else `_SPLIT`. Split the longest until the rest deal out evenly."""
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    all_tokens, all_work = sum(lengths), sum(length * length for length in lengths)
    homes = [_SPLIT] * len(lengths)
    limit = all_tokens / cp
    while whole := [doc for doc in longest_first if 0 < lengths[doc] <= limit]:
        deal = _deal([lengths[doc] for doc in whole], cp)
        if _is_even(deal.tokens, all_tokens) and _is_even(deal.work, all_work):
            for doc, rank in zip(whole, deal.homes, strict=True):
                homes[doc] = rank
            break
        limit = _LIMIT_DECAY * lengths[whole[0]]
    return homes


class _Deal(NamedTuple):
    homes: list[int]  # by document
    tokens: list[int]  # by rank
    work: list[int]  # by rank: the sum of its documents' squared lengths


def _deal(lengths: list[int], cp: int) -> _Deal:
    """Give each document, longest first, to the idlest rank.

    Long documents have most of the attention's work, so they even that out. Short ones then even out the tokens.
    """
    homes, tokens, work = [], [0] * cp, [0] * cp
    typical_length = sum(length * length for length in lengths) / sum(lengths)  # of a random token's document
    long_count = sum(length > typical_length / 2 for length in lengths)
    for documents, load in (lengths[:long_count], work), (lengths[long_count:], tokens):
        idlest_first = sorted((load[rank], rank) for rank in range(cp))  # a heap
        for length in documents:
            _, rank = idlest_first[0]
            homes.append(rank)
            tokens[rank] += length
            work[rank] += length * length
            heapq.heapreplace(idlest_first, (load[rank], rank))
    return _Deal(homes, tokens, work)


def _is_even(loads: list[int], total: int) -> bool:
    """Whether the ranks are balanced, given their `loads` from whole documents and equal shares of the rest."""
    from_split_documents = total - sum(loads)
    return max(loads) * len(loads) + from_split_documents <= _TOLERATED_IMBALANCE * total
