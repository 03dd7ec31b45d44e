"""Documents that begin alike, laid out so that each shared token is there once.

Such documents form trees. Each document keeps a *branch*: its tokens from the *fork* on, where it leaves the document
that *lends* it the earlier ones. The ring runs on the branches, laid end to end:

    documents   P P P a a       branches   P P P a a b b c       b forks from the first after 3 tokens,
                P P P b b                                        and c from b after 4
                P P P b c
                                key        P P P a a b b c
                                query a    # # # # # . . .
                                      b    + + + . . # # .       #  its own branch
                                      c    + + + . . * . #       +  its root's branch, * the next ancestor's

A branch follows the most documents at each fork, so a query has at most log2(documents) ancestors.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan.schedule.layout import Layout, zigzag_over
from ringspan.schedule.mask import Mask
from ringspan.schedule.placement import SubRing, place
from ringspan.schedule.ranges import Ranges

# A fork must save this share of the tokens after it. Answers that open with the same few words are not worth a tile.
_LEAST_SAVING = 1 / 32


class Branch(NamedTuple):
    document: int
    lender: int | None  # an earlier branch; a root has none
    fork: int  # how many of the document's first tokens it borrows


@dataclass(frozen=True, eq=False)
class Forest:
    """An *original* token is numbered along the documents, and a *distinct* one along the branches."""

    doc_lengths: Sequence[int]
    branches: Sequence[Branch]  # one for each document, maybe empty; each is followed by all that borrow from it

    @classmethod
    def grow(cls, doc_lengths: Sequence[int], ranked: Sequence[int], common: Sequence[int]) -> "Forest":
        """`ranked` are the documents in lexical order. The i-th and the next begin with `common[i]` equal tokens."""
        dictionary = _Dictionary([doc_lengths[document] for document in ranked], common)
        branches: list[Branch] = []
        pending: list[tuple[range, int | None, int]]
        pending = [(group, None, 0) for group in dictionary.groups(range(len(ranked)), 0)]
        while pending:
            group, lender, fork = pending.pop()
            while len(group) > 1:
                depth = dictionary.shared_by(group)
                *others, group = sorted(dictionary.groups(group, depth), key=dictionary.weight)
                pending += [(other, len(branches), depth) for other in others]
            branches.append(Branch(ranked[group.start], lender, fork))
        return cls(doc_lengths, branches)

    @cached_property
    def sizes(self) -> list[int]:
        """The tokens in each branch."""
        return [self.doc_lengths[branch.document] - branch.fork for branch in self.branches]

    @cached_property
    def originals(self) -> Ranges:
        """Which original token each distinct one is."""
        has_tokens = self._sizes > 0
        return Ranges((self._document_starts + self._forks)[has_tokens], self._sizes[has_tokens])

    @cached_property
    def sources(self) -> Ranges:
        """Which distinct token stands for each original one."""
        in_order = self._pieces.roll(-1, dims=1)[self._document_starts.argsort()]  # a document's own piece comes last
        first, stop, shift = in_order.flatten(0, 1).T
        return Ranges(first + shift, stop - first)

    @cached_property
    def loans(self) -> Tensor:
        """[3, loans]: the original token where a borrower starts, where its lender does, and how many it borrows."""
        pairs = [(number, branch.lender) for number, branch in enumerate(self.branches) if branch.lender is not None]
        borrowers, lenders = _tensor(pairs).view(-1, 2).T
        return torch.stack([self._document_starts[borrowers], self._document_starts[lenders], self._forks[borrowers]])

    def layout(self, cp: int, sub_rings: bool = True) -> Layout:
        """A tree gets a sub-ring, as a document would, and its root is zigzagged over that.

        The trees that grow from the root are placed inside that sub-ring in the same way. So many answers to one
        prompt stay whole on their ranks, and only the prompt travels:

            rank   0   1   2   3
                 |  P P P P a a  |
                 | b | c | d | e |
        """
        tokens = list(self.sizes)  # of each branch, and then of its whole tree
        works = [size * (size + 2 * branch.fork) for branch, size in zip(self.branches, self.sizes, strict=True)]
        borrowers: defaultdict[int | None, list[int]] = defaultdict(list)
        for number, (_, lender, _) in reversed(list(enumerate(self.branches))):
            borrowers[lender].append(number)
            if lender is not None:
                tokens[lender] += tokens[number]
                works[lender] += works[number]

        homes: dict[int | None, SubRing] = {None: SubRing(0, cp)}
        for lender in filter(borrowers.__contains__, (None, *range(len(self.branches)))):
            home, roots = homes[lender], borrowers[lender]
            inside = place([tokens[root] for root in roots], home.ranks, sub_rings, [works[root] for root in roots])
            for root, (first, ranks) in zip(roots, inside, strict=True):
                homes[root] = SubRing(home.first + first, ranks)
        return zigzag_over(self.sizes, [homes[number] for number in range(len(self.branches))], cp)

    def mask(self, original: Mask) -> Mask:
        """What the distinct tokens see, given a mask over the original ones for which `is_alike_under` holds."""
        starts = self._document_starts
        # An edge bends where it enters or leaves a piece, so the queries there are listed too.
        borders = (starts[:, None, None] + self._pieces[..., :2]).unique()
        turns = torch.cat([original.queries, original.crossings(borders), borders - 1, borders]).unique()

        branch, queries = _within(turns, starts + self._forks, self._sizes)
        first, stop, shift = self._pieces[branch].permute(2, 1, 0)  # each [pieces, listed]
        edges = ((edge - starts[branch]).clamp(first, stop) + shift for edge in original.at(queries))
        queries = queries - starts[branch] + shift[0]
        own, *ancestors = (Mask(queries, *interval) for interval in zip(*edges, strict=True))
        return replace(own, others=tuple(ancestors))

    def is_alike_under(self, original: Mask) -> bool:
        """Whether each borrowed token sees the same keys as its lender's does, and only borrowed ones."""
        *sides, sizes = self.loans
        # Two edges that meet wherever either of them bends are one.
        loans, offsets = [torch.arange(len(sizes), device="cpu")], [sizes - 1]
        for starts in sides:
            loan, queries = _within(original.queries, starts, sizes)
            loans.append(loan)
            offsets.append(queries - starts[loan])
        loan, offset = torch.cat(loans), torch.cat(offsets)
        ours, theirs = (torch.stack(original.at(starts[loan] + offset)) - starts[loan] for starts in sides)
        return ours.equal(theirs) and bool((ours[1] <= sizes[loan]).all())

    @cached_property
    def _pieces(self) -> Tensor:
        """[branches, pieces, 3]: where a document's tokens are. Its own come first, then its ancestors' from the root.

        A piece is the tokens from `first` up to `stop` of the document. Adding `shift` gives the distinct tokens.
        """
        table: list[list[tuple[int, int, int]]] = []
        for (_, lender, fork), size, end in zip(self.branches, self.sizes, accumulate(self.sizes), strict=True):
            table.append([(fork, fork + size, end - size - fork)])
            if lender is not None:
                (first, _, shift), *earlier = table[lender]
                table[-1] += [*earlier, (first, fork, shift)]
        most = max(map(len, table))
        return _tensor([pieces + [(0, 0, 0)] * (most - len(pieces)) for pieces in table])

    @cached_property
    def _document_starts(self) -> Tensor:
        """[branches], in original tokens."""
        return _tensor([0, *accumulate(self.doc_lengths)])[[branch.document for branch in self.branches]]

    @cached_property
    def _forks(self) -> Tensor:
        return _tensor([branch.fork for branch in self.branches])

    @cached_property
    def _sizes(self) -> Tensor:
        return _tensor(self.sizes)


class _Dictionary:
    """Documents in lexical order. Those that share a prefix are neighbours, and so make a `range`."""

    def __init__(self, lengths: Sequence[int], common: Sequence[int]) -> None:
        self._common = common
        self._tokens_before, self._common_before = [0, *accumulate(lengths)], [0, *accumulate(common)]

    def shared_by(self, group: range) -> int:
        return min(self._common[group.start : group.stop - 1])

    def weight(self, group: range) -> tuple[int, int]:
        """Its documents, and its distinct tokens."""
        repeated = self._common_before[group.stop - 1] - self._common_before[group.start]
        return len(group), self._tokens_before[group.stop] - self._tokens_before[group.start] - repeated

    def groups(self, group: range, depth: int) -> Iterator[range]:
        """Its documents, each alone or among those with which it shares enough tokens past `depth`."""
        pending = [group]
        while pending:
            group = pending.pop()
            if len(group) == 1 or self._is_worth_a_fork(group, depth):
                yield group
            else:
                shared = self.shared_by(group)
                cuts = [place for place in group[1:] if self._common[place - 1] == shared]
                pending += [range(*ends) for ends in pairwise([group.start, *cuts, group.stop])]

    def _is_worth_a_fork(self, group: range, depth: int) -> bool:
        documents, distinct = self.weight(group)
        return (self.shared_by(group) - depth) * (documents - 1) > _LEAST_SAVING * (distinct - depth)


def _within(tokens: Tensor, starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Range by range, those of the sorted `tokens` that lie in it: the range's number, and the token."""
    first = torch.searchsorted(tokens, starts.contiguous())
    counts = torch.searchsorted(tokens, starts + sizes) - first
    return torch.repeat_interleave(counts), tokens[Ranges(first, counts).expanded()]


def _tensor(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
