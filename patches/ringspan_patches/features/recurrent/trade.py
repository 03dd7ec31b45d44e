"""Trading tokens for heads around a recurrence's kernel.

A rank then has whole rows, in order, of its share of the heads or channels, which are independent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.collectives import HeadExchange, gather_tokens
from ringspan.comm.transport import Transport
from ringspan_patches.features.recurrent.spans import Pack, Spans, joined, split_into


@dataclass(frozen=True)
class Trade:
    exchange: HeadExchange
    spans: Spans  # of the whole batch

    def __call__(
        self,
        kernel: Callable[..., tuple[Tensor, Tensor | None]],
        streams: Sequence[Tensor],
        weights: Sequence[Tensor | None],
        *,
        shared: Sequence[Tensor] = (),
        together: bool = False,
        final_states: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`kernel(pack, *streams, *shared, *weights)` gives outputs like the first stream, and maybe a final state.

        Streams are [1, local tokens, heads, ...] and weights [heads, ...]. The `shared` streams have no heads.
        A pack has several spans only with `together`. With `final_states`, every rank gets all: [spans, heads, ...].
        """
        transport = self.exchange.transport
        (_, tokens, heads, *_), count = streams[0].shape, self.exchange.counts[transport.rank]
        mine = [self.exchange.to_heads(_grouped(x[:, :count], heads, transport.size)) for x in streams]
        mine += [self.exchange.gather(x[:, :count]) for x in shared]
        my_weights = [None if x is None else x.tensor_split(transport.size)[transport.rank] for x in weights]
        packs, dtype = self.spans.packs(mine, together and not final_states), streams[0].dtype

        states: Sequence[Tensor | None] = ()
        if mine[0].numel():
            results = (kernel(pack, *part, *my_weights) for pack, part in split_into(packs, mine))
            outputs, states = zip(*results, strict=True)
            out = joined(outputs).to(dtype)  # all ranks must send one dtype
        else:  # no head for this rank, but the others wait for it in the backward too
            out = mine[0] + sum(x.sum().to(dtype) for x in (*mine, *my_weights) if x is not None)
            if final_states:  # one token must show it the shape and dtype of what will arrive
                _, state = kernel(Pack([1], out.device), *(x[:, :1] for x in (*streams, *shared)), *weights)
                states = [None if state is None else state[:, :0]] * len(packs)

        out = self.exchange.to_tokens(out, heads)
        out = out if tokens == count else pad(out, (0, 0) * (out.ndim - 2) + (0, tokens - count))
        if not final_states:
            return out, None
        return out, from_all_heads(torch.cat([state for state in states if state is not None]), heads, transport)

    def bytes_for(self, streams: Sequence[Tensor]) -> int:
        """What all ranks together hand to the exchange in a forward."""
        heads, ranks = streams[0].shape[2], self.exchange.transport.size
        both_ways = (*streams, streams[0])
        by_token = sum(_groups(x.shape[2], heads, ranks) * math.prod(x.shape[3:]) * x.itemsize for x in both_ways)
        return sum(self.exchange.counts) * by_token


def from_all_heads(states: Tensor, heads: int, transport: Transport) -> Tensor:
    """[spans, local heads, ...] to [spans, heads, ...] on every rank."""
    places = torch.arange(heads, device=states.device).tensor_split(transport.size)
    return gather_tokens(states.transpose(0, 1), places, heads, transport).transpose(0, 1)


def _grouped(x: Tensor, heads: int, ranks: int) -> Tensor:
    """Repeat a stream that groups of heads share, just enough for it to be split as the heads are."""
    groups = _groups(x.shape[2], heads, ranks)
    return x if groups == x.shape[2] else x.repeat_interleave(groups // x.shape[2], dim=2)


def _groups(given: int, heads: int, ranks: int) -> int:
    groups = math.lcm(given, ranks)
    return heads if heads % groups else groups
