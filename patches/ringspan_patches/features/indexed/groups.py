"""Which rank sums up each group of tokens into one key, and how it gets those tokens.

A document's tokens form groups of `size`, and an unfinished one at its end is left out. A group belongs to the rank
that holds its last token, so few tokens travel. With `overlap`, a summary also reads the group before its own:

    size 2     token    a a a a a a a       rank 0 lays out   - - 0 1 2 3 4 5 - -
               owner    0 0 1 1 1 0 0       and keeps             [0]     [2]
               group    [0] [1] [2]

A dash is a blank, which gets no weight. The last group is always blank, so that no rank has nothing to lay out.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.collectives import HeadExchange, all_to_all
from ringspan.schedule.layout import runs_of
from ringspan.schedule.mask import CommonKeys
from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.features.indexed.rows import QueryTile, stretches
from ringspan_patches.model.shard import Shard

_BLANK = -1


class SummaryGroups:
    """Tokens are numbered as in the layout, and groups through all documents."""

    def __init__(self, shard: Shard, size: int, overlap: bool) -> None:
        layout, batch, self._transport, self._device = shard.layout, shard.batch, shard.transport, shard.device
        self._size, self._overlap = size, overlap
        lengths = torch.tensor(layout.doc_lengths, device="cpu")
        first_tokens, counts = lengths.cumsum(0) - lengths, lengths // size
        first_groups = counts.cumsum(0) - counts
        self._positions = Ranges(torch.zeros_like(counts), counts).expanded() * size  # [groups], in their documents
        self._starts = first_tokens.repeat_interleave(counts) + self._positions
        self.count = len(self._starts)

        document = torch.arange(len(lengths), device="cpu").repeat_interleave(lengths)  # [tokens]
        place = torch.arange(len(document), device="cpu") - first_tokens[document]
        start = first_groups[document]
        self.finished = CommonKeys(self.count, start, start + (place + 1) // size)
        self.all = CommonKeys(self.count, torch.zeros_like(start), torch.full_like(start, self.count))
        self.tokens = runs_of(layout, self._transport.rank).expanded()
        self._document, self._place = document[self.tokens], place[self.tokens]
        self.first_groups: list[int] = first_groups.tolist()
        # The candidates that `topk` gets in one process, on which ties depend. It takes a packed document only alone.
        self.widths = [-(-(length if batch.packed else batch.length) // size) for length in layout.doc_lengths]

        self._plan_messages(layout.owners.repeat_interleave(layout.sizes))

    def _plan_messages(self, owners: Tensor) -> None:
        """`owners` is [tokens]."""
        me, ranks = self._transport.rank, range(self._transport.size)
        groups_by_rank = [(owners[self._starts + self._size - 1] == rank).nonzero()[:, 0] for rank in ranks]
        self._exchange = HeadExchange.among(
            self._transport, [Ranges(each, torch.ones_like(each)) for each in groups_by_rank], self._device
        )
        wanted, kept = zip(*map(self._lay_out, groups_by_rank), strict=True)
        local_index, owners = (owners == me).cumsum(0) - 1, pad(owners, (0, 1), value=len(ranks))  # blanks come last
        self._sent = [to_device(local_index[tokens[owners[tokens] == me]], self._device) for tokens in wanted]

        sources = owners[wanted[me]]
        *self._incoming, _ = sources.bincount().tolist()
        arrival = sources.argsort(stable=True).argsort().clamp_(max=sum(self._incoming))
        self._order, self.kept = to_device(arrival, self._device), to_device(kept[me], self._device)
        # Dynamic RoPE goes by the highest position that it is shown, so the last, blank group has the batch's.
        positions = pad(self._positions[groups_by_rank[me]], (0, 1), value=(max(self.widths) - 1) * self._size)
        self.positions = to_device(positions[None], self._device)

    def _lay_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that a rank needs for these groups, and where the groups and the last blank are among them."""
        starts, is_first = self._starts[groups], self._positions[groups] == 0
        needs_previous = (is_first | (groups.diff(prepend=groups[:1]) != 1)) & self._overlap
        pairs = torch.stack([torch.where(is_first, _BLANK, starts - self._size), starts], dim=1)
        starts = pad(pairs[torch.stack([needs_previous, torch.ones_like(is_first)], dim=1)], (0, 1), value=_BLANK)
        tokens = starts[:, None] + torch.arange(self._size, device="cpu") * (starts[:, None] != _BLANK)
        return tokens.flatten(), pad(1 + needs_previous, (0, 1), value=1).cumsum(0) - 1

    def fetch(self, local: Tensor, blank: Tensor) -> Tensor:
        """From [local tokens, dim] to the tokens of this rank's groups, as in the diagram. `blank` is [1, dim]."""
        shapes: list[tuple[int, ...]] = [(count, local.shape[1]) for count in self._incoming]
        return torch.cat([*all_to_all([local[each] for each in self._sent], shapes, self._transport), blank])[
            self._order
        ]

    def gather(self, summaries: Tensor) -> Tensor:
        """From those of the `kept` groups to [1, all groups, dim]. The ranks' gradients are summed."""
        return self._exchange.gather(summaries[:, :-1])

    def tiles(self, size: int) -> Iterator[QueryTile]:
        """Each document counts as a row."""
        for queries in stretches(self._place, self._document, size):
            before, through = int(self._place[queries.start]), int(self._place[queries.stop - 1]) + 1
            counts = torch.arange(before, through + 1, device=self._device)[None]
            yield QueryTile(int(self._document[queries.start]), queries, counts, slice(0, through // self._size))
