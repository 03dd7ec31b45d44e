"""A short causal convolution on the shard.

Its *halo* is the few tokens before a segment that the segment's first outputs read. A rank puts one in front of each
of its segments, with zeros where a span begins. The kernel then needs no boundaries. The halos' outputs are dropped:

    whole, cp = 2    a b c d e f g h         width 3, so a halo has 2 tokens
    rank 0           0 0 a b  e f g h        e and f come from rank 1
    rank 1           a b c d e f             a and b come from rank 0

After a segment that is shorter than the halo, the tokens come from several ranks.
"""

import torch
from torch import Tensor

from ringspan.comm.collectives import all_to_all
from ringspan.comm.transport import Transport
from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.features.recurrent.segments import NONE, Segments
from ringspan_patches.features.recurrent.spans import Spans


class Halos:
    """What one rank sends and receives for halos of `size` tokens. `lengths` are those of its own segments."""

    def __init__(
        self, segments: Segments, lengths: Tensor, size: int, transport: Transport, device: torch.device
    ) -> None:
        self._transport = transport
        self.spans = Spans((lengths + size).tolist(), device)  # the segments with their halos
        firsts = (lengths + size).cumsum(0) - lengths  # the place of each segment's first token, after its halo
        self._length = int((lengths + size).sum())
        self._own_places = Ranges(firsts, lengths).expanded(device)

        reader, distance, token = _reads(segments, size)
        holder = segments.holding(token)
        sender, receiver, mine = segments.owners[holder], segments.owners[reader], segments.owners == transport.rank
        number = mine.cumsum(0) - 1  # of each of this rank's segments, among them
        self._anyone_reads = bool(len(token))

        sent, self._sent_counts = _by_peer(sender == transport.rank, receiver, transport.size)
        local_starts = (lengths.cumsum(0) - lengths)[number[holder[sent]]]
        self._sent = to_device(local_starts + token[sent] - segments.starts[holder[sent]], device)

        received, self._received_counts = _by_peer(receiver == transport.rank, sender, transport.size)
        self._received_places = to_device(firsts[number[reader[received]]] - distance[received], device)

    def added_to(self, x: Tensor) -> Tensor:
        """[1, local tokens, channels] to [1, local tokens and halos, channels]."""
        x, channels = x.squeeze(0), x.shape[2]
        # Unlike `index_copy`, `index_put` does not keep its source for the backward.
        extended = x.new_zeros(self._length, channels).index_put_((self._own_places,), x)
        if self._anyone_reads:
            parts = x.index_select(0, self._sent).split(self._sent_counts)
            arrivals = all_to_all(parts, [(count, channels) for count in self._received_counts], self._transport)
            extended.index_add_(0, self._received_places, torch.cat(arrivals))
        return extended[None]

    def spread(self, x: Tensor) -> Tensor:
        """[1, local tokens, ...] with zeros in place of the halos: for what only a token's own output reads."""
        return x.new_zeros(self._length, *x.shape[2:]).index_put_((self._own_places,), x.squeeze(0))[None]

    def dropped_from(self, extended: Tensor) -> Tensor:
        return extended.index_select(1, self._own_places)


def _reads(segments: Segments, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token of a halo, but for the zeros: the segment that reads it, how far back it is, and which it is."""
    steps_back = [segments.starts]
    for _ in range(size):
        steps_back.append(segments.before(steps_back[-1]))
    tokens = torch.stack(steps_back, dim=1)[:, 1:]
    reader, column = (tokens != NONE).nonzero().T
    return reader, column + 1, tokens[reader, column]


def _by_peer(chosen: Tensor, peers: Tensor, ranks: int) -> tuple[Tensor, list[int]]:
    """The indices of the chosen reads, sorted by peer, and how many each peer has."""
    reads = chosen.nonzero()[:, 0]
    return reads[peers[reads].argsort(stable=True)], peers[reads].bincount(minlength=ranks).tolist()
