"""One forward of a new token in each row. Every rank runs all of it, and only attention differs."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ringspan.attention.decoding import CacheAttention
from ringspan.attention.operands import Operands
from ringspan.attention.ring import autocast_operands
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan_patches.features.generation.cache import RingCache
from ringspan_patches.features.generation.slots import Slots
from ringspan_patches.model.attention import DecoderRun
from ringspan_patches.model.masks import MaskFunction, parse
from ringspan_patches.model.on_ring import ModelOnRing


class DecodeStep(DecoderRun):
    decodes = True

    def __init__(self, ring: ModelOnRing, names: dict[nn.Module, str], cache: RingCache) -> None:
        super().__init__(names, torch.tensor([cache.length], device="cpu"))
        self._ring, self._cache = ring, cache
        self._slots: dict[MaskFunction, Slots] = {}  # of the last layer with that mask
        self._plans: dict[tuple[MaskFunction, Slots], CacheAttention] = {}

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        """q and the result are [rows, 1, heads, dim], and k and v are the cache's [1, slots, heads, dim]."""
        q, k, v = autocast_operands(operands.q, operands.k, operands.v)
        # A layer that has not asked the cache uses the K/V of an earlier layer of its kind.
        slots = self._cache.take_last_returned() or self._slots.get(mask)
        if slots is None or k.shape[:2] != (1, max(slots.used, 1)) or q.shape[1] != 1:
            raise UnsupportedError(
                f"{self.names[module]} attends to other keys than those in its cache, which the ring cannot shard. "
                "Use model.generate, which runs unsharded on each rank."
            )
        self._slots[mask] = slots
        if (mask, slots) not in self._plans:
            self._plans[mask, slots] = self._plan(self.names[module], mask, slots)
        if scoring.dropout:  # all ranks draw the same numbers here, but hold other keys
            scoring = replace(scoring, seed=int(torch.randint(2**62, (), device="cpu")) + self._ring.transport.rank)
        return self._plans[mask, slots](q[:, 0], k[0], v[0], scoring, operands.sinks)[:, None]

    def _plan(self, layer: str, mask: MaskFunction, slots: Slots) -> CacheAttention:
        column = self._cache.length
        seen = parse(mask, layer).first_keys(column, self._cache.first_columns)
        visible = slots.visible([max(first, slots.first_column(column)) for first in seen])
        return CacheAttention(visible, self._ring.transport, self._ring.options.kernel)
