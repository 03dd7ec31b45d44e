"""Which tokens each rank holds.

Under a causal mask, late tokens see more keys than early ones. Zigzag gives each rank an early and
a late chunk of a document, so that all have the same work. `placement.py` chooses the ranks that share
each document, and short ones stay whole on one rank:

    cp = 2    document   A A A A A A A A B B C C
              chunk      0 0 1 1 2 2 3 3
              rank       0 0 1 1 1 1 0 0 0 0 1 1
              runs       |2| |  4  | |  4  | |2|

A *run* is a stretch of consecutive tokens on one rank. A layout stores only its runs.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ringspan.schedule.placement import SubRing, place
from ringspan.schedule.ranges import Ranges

MAX_TOKENS = 2**31 - 1  # fused kernels count tokens in int32


@dataclass(frozen=True, eq=False)
class Layout:
    """The sequence, cut into runs. A rank holds its runs in the sequence's order. `ringspan.Layout` adds `unshard`."""

    doc_lengths: tuple[int, ...]
    cp: int
    sizes: Tensor  # [runs], none empty
    owners: Tensor  # [runs], no two neighbours equal

    @classmethod
    def zigzag(cls, doc_lengths: Sequence[int], cp: int, *, split_all: bool = False, sub_rings: bool = True) -> Self:
        """Cut a document into 2 x cp chunks, and give rank p chunks p and 2 x cp - 1 - p.

        In a packed sequence, each document is cut over only as many neighbouring ranks as it takes to keep tokens
        and work within 2% of even. Short ones stay uncut, and need no transfer at all. No length needs padding.

        Args:
            doc_lengths: The tokens in each document of the sequence, in order: [S] for one document.
            cp: The number of ranks in the ring.
            split_all: Cut every document over all ranks.
            sub_rings: Without them, a document is uncut on one rank or cut over all, as `route="neighbour"` needs
                for its balance.

        Returns:
            The layout, which is the same on every rank that passes the same arguments.

        Raises:
            ValueError: cp is below 1, a length is negative or no integer, or the sequence does not
                have from 1 to 2**31 - 1 tokens.
        """
        docs = _checked_lengths(doc_lengths, cp)
        homes = [SubRing(0, cp)] * len(docs) if split_all else place(docs, cp, sub_rings)
        return cls._from_runs(docs, cp, *_zigzag_chunks(docs, homes))

    @classmethod
    def contiguous(cls, doc_lengths: Sequence[int], cp: int) -> Self:
        """Give rank p the p-th slice of the sequence. This is the baseline, which a causal mask leaves unbalanced.

        Args:
            doc_lengths: The tokens in each document of the sequence, in order: [S] for one document.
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
        """[runs]: the place in the sequence of each run's first token."""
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
            [local tokens], int64 on the CPU: each token's place in the sequence, in rising order.

        Raises:
            ValueError: The ring has no such rank.
        """
        return runs_of(self, rank).expanded()

    def shard(self, whole: Tensor, rank: int, dim: int) -> Tensor:
        """Select a rank's tokens. This is differentiable, and does not communicate.

        Args:
            whole: A tensor that has all the sequence's tokens, on any device.
            rank: The rank within the ring, from 0 to cp - 1.
            dim: The axis of the tokens.

        Returns:
            A copy of `whole` in which axis `dim` has only the tokens of `indices(rank)`.

        Raises:
            ValueError: The ring has no such rank, or axis `dim` is not as long as the sequence.
        """
        if whole.shape[dim] != sum(self.doc_lengths):
            raise ValueError(f"The layout has {sum(self.doc_lengths)} tokens, but axis {dim} has {whole.shape[dim]}.")
        return whole.index_select(dim, runs_of(self, rank).expanded(whole.device))

    def merged(self, ranks: int) -> Self:
        """The layout that the ring sees under head parallelism.

        Args:
            ranks: How many consecutive ranks act as one. It must divide cp.

        Returns:
            A layout for cp / ranks, in which each rank holds the tokens of one such group.
        """
        return self._from_runs(self.doc_lengths, self.cp // ranks, self.sizes, self.owners // ranks)


def zigzag_over(lengths: Sequence[int], homes: Sequence[SubRing], cp: int) -> Layout:
    """Each document zigzagged over a sub-ring that has been chosen already."""
    return Layout._from_runs(tuple(lengths), cp, *_zigzag_chunks(lengths, homes))


def from_owners(owners: Tensor, cp: int) -> Layout:
    """The layout in which token i is on rank `owners[i]`."""
    ranks, sizes = owners.unique_consecutive(return_counts=True)
    return Layout((len(owners),), cp, sizes, ranks)


def on_one_rank(tokens: int, rank: int, cp: int) -> Layout:
    return Layout((tokens,), cp, torch.tensor([tokens], device="cpu"), torch.tensor([rank], device="cpu"))


def repeated(layout: Layout, times: int) -> Layout:
    """For a batch of sequences that all have this layout, laid end to end."""
    sizes, owners = layout.sizes.repeat(times), layout.owners.repeat(times)
    return Layout._from_runs(layout.doc_lengths * times, layout.cp, sizes, owners)


def has_sub_rings(layout: Layout) -> bool:
    """Whether a document of some length is zigzagged over several ranks, but not over all."""
    lengths = torch.tensor(layout.doc_lengths, device="cpu")
    ends, run_stops = lengths.cumsum(0), layout.sizes.cumsum(0)
    is_long = lengths >= 2 * layout.cp
    first, last = (torch.searchsorted(run_stops, token[is_long], right=True) for token in (ends - lengths, ends - 1))
    is_zigzag = (layout.owners[first] == layout.owners[last]) & (last > first)
    return bool((is_zigzag & (last - first < 2 * layout.cp - 2)).any())


def runs_of(layout: Layout, rank: int) -> Ranges:
    """A rank's runs, as ranges of the row."""
    if not 0 <= rank < layout.cp:
        raise ValueError(f"A layout for cp={layout.cp} has ranks 0 to {layout.cp - 1}, not {rank}.")
    mine = layout.owners == rank
    return Ranges(layout.starts[mine], layout.sizes[mine])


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


def _zigzag_chunks(docs: Sequence[int], homes: Sequence[SubRing]) -> tuple[Tensor, Tensor]:
    """The size and the owner of each chunk, in the row's order. A document on n ranks has 2 x n chunks."""
    # Tokens left over by the division go to one turn after another. Each document carries on where the
    # last one of its sub-ring stopped, so that no rank gets the spare tokens of them all.
    placed: defaultdict[SubRing, int] = defaultdict(int)
    tokens_before = []
    for length, home in zip(docs, homes, strict=True):
        tokens_before.append(placed[home])
        placed[home] += length

    columns = docs, tokens_before, *zip(*homes, strict=True)
    table = torch.tensor(columns, dtype=torch.int64, device="cpu")  # [4, documents]
    chunk = Ranges(torch.zeros_like(table[0]), 2 * table[3]).expanded()  # its number in its document
    length, before, first_rank, ranks = table.repeat_interleave(2 * table[3], dim=1)  # each [chunks]
    # Turns go round the ranks twice: first for their early chunks, then for their late ones.
    turn = torch.where(chunk < ranks, chunk, 3 * ranks - 1 - chunk)
    gets_a_spare_token = (turn - before) % (2 * ranks) < length % (2 * ranks)
    return length // (2 * ranks) + gets_a_spare_token, first_rank + turn % ranks
