"""One rank's part of one batch."""

from collections import Counter, defaultdict
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.attention.cache import AttentionCache
from ringspan.attention.ring import RingAttention
from ringspan.comm.collectives import HeadExchange, unshard, with_whole_gradient
from ringspan.comm.transport import Transport
from ringspan.kernels.base import Scoring
from ringspan.options import Options
from ringspan.schedule.layout import Layout
from ringspan_patches.model.attention import DecoderRun
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.masks import MaskFunction, read_mask


class Shard(DecoderRun):
    """The model sees this rank's tokens, from all rows, as a single row: [1, local tokens, ...].

    whole    a b c d e f g h      take     ->   rank 0   a b g h i l
             i j k l . . . .      restore  <-   rank 1   c d e f j k

    With `spare`, and on a rank with no token, that row ends in a copy of the token with the batch's
    highest position. It takes no part in attention and has no effect on the result.
    """

    def __init__(
        self,
        batch: Batch,
        transport: Transport,
        options: Options,
        device: torch.device,
        names: dict[nn.Module, str],
        spare: bool,
    ) -> None:
        self.batch, self.transport, self.options, self.device = batch, transport, options, device
        self.layout = Layout.zigzag(batch.doc_lengths, transport.size)
        places = [batch.slots[self.layout.indices(rank)] for rank in range(transport.size)]
        self.slots = places[transport.rank]
        self.count = len(self.slots)
        if spare or not self.count:
            self.slots = torch.cat([self.slots, batch.positions.argmax()[None] % (batch.rows * batch.length)])
        self._taken, self._places = self.slots.to(device), torch.cat(places).to(device).split(self.layout.counts)
        super().__init__(names, self._taken % batch.length)
        self._rings: dict[MaskFunction, RingAttention] = {}
        self._keep = options.keep_attention and torch.is_grad_enabled()
        self._caches: dict[nn.Module, AttentionCache] = defaultdict(partial(AttentionCache, options.offload))
        self._calls: Counter[nn.Module] = Counter()

    def take(self, whole: Tensor) -> Tensor:
        """[rows, length, ...] to [1, local tokens, ...], on the model's device."""
        slots = self._taken if whole.device == self.device else self.slots
        return whole.flatten(0, 1)[slots][None].to(self.device)

    def with_whole_gradient(self, whole: Tensor) -> Tensor:
        """For a caller's own input, whose gradient neither DDP nor FSDP will average over the ring."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        return with_whole_gradient(whole.flatten(0, 1), self._places, self.transport).view(whole.shape)

    def restore(self, local: Tensor) -> Tensor:
        """[1, local tokens, ...] to [rows, length, ...] on every rank, with zeros at padding."""
        shape = self.batch.rows, self.batch.length
        whole = unshard(local[0, : self.count], self._places, shape[0] * shape[1], self.transport)
        return whole.unflatten(0, shape)

    def gather(self, local: Tensor) -> Tensor:
        """Like `restore`, for a layer from whose result each rank goes on with its own tokens only."""
        tokens = self.head_exchange.gather(local[:, : self.count])[0]
        whole = tokens.new_zeros(self.batch.rows * self.batch.length, *tokens.shape[1:])
        return whole.index_copy(0, self._real_slots, tokens).unflatten(0, self.batch.real.shape)

    @property
    def kernel_names(self) -> set[str]:
        return {ring.kernel.name for ring in self._rings.values() if ring.kernel}

    @cached_property
    def real(self) -> Tensor:
        return self.batch.real.to(self.device)

    @cached_property
    def _real_slots(self) -> Tensor:
        return self.batch.slots.to(self.device)

    @cached_property
    def head_exchange(self) -> HeadExchange:
        return HeadExchange.among(self.transport, self._places, self.device)

    def attend(
        self,
        module: nn.Module,
        mask: MaskFunction,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        if mask not in self._rings:
            intervals = read_mask(mask, self.batch, self.names[module])
            self._rings[mask] = RingAttention(self.layout, intervals, self.transport, self.options, self.device)
        if self._keep:
            self._calls[module] += 1
        cache = self._caches[module] if self._keep else self._caches.get(module)
        if q.shape[1] == self.count:
            return self._rings[mask](q, k, v, scoring, sinks, cache)
        q, k, v = (x[:, : self.count] for x in (q, k, v))
        return pad(self._rings[mask](q, k, v, scoring, sinks, cache), (0, 0, 0, 0, 0, 1))

    def finish(self) -> None:
        """The forward is over. Any later attention is a checkpoint's recompute."""
        self._keep = False
        # A layer that ran twice could not tell which of its results a recompute wants.
        self._caches = {module: cache for module, cache in self._caches.items() if self._calls[module] == 1}
        for cache in self._caches.values():
            cache.recording = False
