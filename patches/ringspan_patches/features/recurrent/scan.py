"""How the convolutions and recurrences of one batch cross the ranks."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from ringspan.kernels.base import at_least_fp32
from ringspan_patches.features.recurrent.halo import Halos
from ringspan_patches.features.recurrent.relay import Relay
from ringspan_patches.features.recurrent.rules import Rule
from ringspan_patches.features.recurrent.segments import Segments
from ringspan_patches.features.recurrent.spans import Spans
from ringspan_patches.features.recurrent.trade import Trade
from ringspan_patches.model.shard import Shard


class Scan:
    """All layers and their recomputes share it, and with it the indices and boundaries. It does not keep the shard."""

    def __init__(self, shard: Shard) -> None:
        self._transport, self._device = shard.transport, shard.device
        self.trade = Trade(shard.head_exchange, Spans(shard.batch.spans, shard.device))
        self._segments = Segments.of(shard.layout, shard.batch.spans, shard.sources)
        # A spare token is a span of its own. So even a rank with no token runs each kernel, and uses each weight.
        lengths = self._segments.sizes[self._segments.owners == shard.transport.rank]
        self._lengths = pad(lengths, (0, len(shard.slots) - shard.count), value=1)
        self._halos: dict[int, Halos] = {}
        self._relays: dict[bool, Relay] = {}

    def halos(self, size: int) -> Halos:
        if size not in self._halos:
            self._halos[size] = Halos(self._segments, self._lengths, size, self._transport, self._device)
        return self._halos[size]

    def recur(
        self, rule: Rule, streams: Sequence[Tensor], weights: Sequence[Tensor | None], final_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs of this rank's tokens, and maybe the final states of all spans, by the way that sends less."""
        if final_states not in self._relays:
            self._relays[final_states] = Relay(
                self._segments, self._lengths, final_states, self._transport, self._device
            )
        relay = self._relays[final_states]
        heads, rows, columns, width = rule.summary_shape(*streams)
        summary_and_state = heads * rows * (2 * columns + width) * at_least_fp32(streams[0].dtype).itemsize
        if relay.count * summary_and_state <= self.trade.bytes_for(streams):
            return relay(rule, streams, weights)
        together = rule.takes_boundaries(streams)
        return self.trade(rule.run, streams, weights, together=together, final_states=final_states)
