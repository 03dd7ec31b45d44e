"""Which tokens each rank holds."""

import heapq
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.comm.collectives import unshard
from ringspan.comm.transport import Transport, as_transport
from ringspan.schedule.ranges import expand_ranges

MAX_TOKENS = 2**31 - 1  # fused kernels count tokens in int32
_SPLIT = -1  # the home of a document that is spread over all ranks
_TOLERATED_IMBALANCE = 1.02


@dataclass(frozen=True, eq=False)
class Layout:
    """The row, cut into runs of consecutive tokens. A rank holds its runs in the row's order."""

    doc_lengths: tuple[int, ...]
    cp: int
    sizes: Tensor  # [runs], none empty
    owners: Tensor  # [runs], no two neighbours equal

    @classmethod
    def zigzag(cls, doc_lengths: Sequence[int], cp: int, *, split_all: bool = False) -> "Layout":
        """Cut a document into 2 x cp chunks, and give rank p chunks p and 2 x cp - 1 - p.

        Short documents of a packed row need no transfer at all if they stay on one rank, so they
        do, as far as tokens and work stay balanced. `split_all` zigzags those too.
        """
        docs = _checked(doc_lengths, cp)
        lengths = torch.tensor(docs, device="cpu")
        homes = torch.tensor([_SPLIT] * len(docs) if split_all else _homes(docs, cp), device="cpu")
        whole = homes != _SPLIT

        # Slot s is a chunk of rank s % cp. Spare tokens take the slots in turn, across documents.
        slots = torch.arange(2 * cp, device="cpu")
        split = lengths[~whole, None]
        turn = (slots - (split.cumsum(0) - split)) % (2 * cp)
        sizes = split // (2 * cp) + (turn < split % (2 * cp))  # [split documents, 2 x cp]
        zigzag = torch.cat([slots[:cp], slots[cp:].flip(0)])
        chunk_sizes, chunk_owners = sizes[:, zigzag].flatten(), (zigzag % cp).repeat(len(split))

        runs = torch.where(whole, 1, 2 * cp)
        sizes, owners = lengths.repeat_interleave(runs), homes.repeat_interleave(runs)
        chunks = owners == _SPLIT
        sizes[chunks], owners[chunks] = chunk_sizes, chunk_owners
        return cls._from_runs(docs, cp, sizes, owners)

    @classmethod
    def contiguous(cls, doc_lengths: Sequence[int], cp: int) -> "Layout":
        """Give rank p the p-th slice of the row: the unbalanced baseline."""
        docs = _checked(doc_lengths, cp)
        edges = torch.arange(cp + 1, device="cpu") * sum(docs) // cp
        return cls._from_runs(docs, cp, edges.diff(), torch.arange(cp, device="cpu"))

    @classmethod
    def _from_runs(cls, docs: tuple[int, ...], cp: int, sizes: Tensor, owners: Tensor) -> "Layout":
        owners, counts = owners[sizes > 0].unique_consecutive(return_counts=True)
        stops = sizes[sizes > 0].cumsum(0)[counts.cumsum(0) - 1]
        return cls(docs, cp, stops.diff(prepend=stops.new_zeros(1)), owners)

    @property
    def starts(self) -> Tensor:
        return self.sizes.cumsum(0) - self.sizes

    @property
    def counts(self) -> list[int]:
        """How many tokens each rank holds."""
        return self.sizes.new_zeros(self.cp).index_add_(0, self.owners, self.sizes).tolist()

    def indices(self, rank: int) -> Tensor:
        """The tokens that `rank` holds, in its local order."""
        if not 0 <= rank < self.cp:
            raise ValueError(f"A layout for cp={self.cp} has ranks 0 to {self.cp - 1}, not {rank}.")
        mine = self.owners == rank
        return expand_ranges(self.starts[mine], self.sizes[mine])

    def shard(self, whole: Tensor, rank: int, dim: int) -> Tensor:
        """`rank`'s tokens of a tensor whose axis `dim` is the whole row."""
        if whole.shape[dim] != sum(self.doc_lengths):
            raise ValueError(f"The layout has {sum(self.doc_lengths)} tokens, but axis {dim} has {whole.shape[dim]}.")
        return whole.index_select(dim, self.indices(rank).to(whole.device))

    def unshard(self, local: Tensor, group: ProcessGroup | Transport | None, dim: int) -> Tensor:
        """The whole row, in order, on every rank. See `collectives.unshard` for its gradient."""
        places = [self.indices(rank).to(local.device) for rank in range(self.cp)]
        whole = unshard(local.movedim(dim, 0), places, sum(self.doc_lengths), as_transport(group))
        return whole.movedim(0, dim)

    def merged(self, ranks: int) -> "Layout":
        """The layout in which every `ranks` consecutive ranks act as one."""
        return self._from_runs(self.doc_lengths, self.cp // ranks, self.sizes, self.owners // ranks)


def _checked(doc_lengths: Sequence[int], cp: int) -> tuple[int, ...]:
    if not isinstance(cp, int) or cp < 1:
        raise ValueError(f"cp must be a whole number of at least 1, not {cp!r}.")
    try:
        docs = tuple(map(operator.index, doc_lengths))
    except TypeError:
        raise ValueError("doc_lengths must be a list of whole numbers: [S] for one document.") from None
    if min(docs, default=0) < 0 or not 0 < sum(docs) <= MAX_TOKENS:
        raise ValueError(f"doc_lengths must not be negative, and must add up to between 1 and {MAX_TOKENS} tokens.")
    return docs


def _homes(lengths: Sequence[int], cp: int) -> list[int]:
    """A rank for each document that stays whole. Split the longest until the rest deal out evenly."""
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    homes = [_SPLIT] * len(lengths)
    limit = sum(lengths) / cp
    while whole := [doc for doc in longest_first if 0 < lengths[doc] <= limit]:
        ranks, tokens, work = _deal([lengths[doc] for doc in whole], cp)
        if _is_even(tokens, sum(lengths)) and _is_even(work, sum(n * n for n in lengths)):
            for doc, rank in zip(whole, ranks, strict=True):
                homes[doc] = rank
            break
        limit = 0.8 * lengths[whole[0]]
    return homes


def _deal(lengths: list[int], cp: int) -> tuple[list[int], list[int], list[int]]:
    """Deal falling lengths: the long ones even out attention work, the short ones token counts."""
    ranks, tokens, work = [], [0] * cp, [0] * cp
    pivot = sum(n * n for n in lengths) / sum(lengths) / 2
    long = sum(n > pivot for n in lengths)
    for hand, load in (lengths[:long], work), (lengths[long:], tokens):
        idlest = sorted((load[rank], rank) for rank in range(cp))
        for length in hand:
            rank = idlest[0][1]
            ranks.append(rank)
            tokens[rank] += length
            work[rank] += length * length
            heapq.heapreplace(idlest, (load[rank], rank))
    return ranks, tokens, work


def _is_even(loads: list[int], total: int) -> bool:
    """Whether whole documents' `loads`, with the rest of `total` shared equally, are balanced."""
    return max(loads) * len(loads) + total - sum(loads) <= _TOLERATED_IMBALANCE * total
