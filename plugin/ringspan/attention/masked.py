"""Attention under any mask, for sequences that lie end to end, and the cache of its plans."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from ringspan.attention.ring import RingAttention, Travels
from ringspan.comm.transport import Transport
from ringspan.kernels.base import Mods, Scoring, at_least_fp32
from ringspan.options import Options
from ringspan.schedule.any_mask import AnyMask
from ringspan.schedule.layout import Layout
from ringspan.schedule.traced import Mod, TracedMod, digest

_MOST_CACHED = 16  # plans for one ring, and rings in one process
_plans: OrderedDict[Hashable, OrderedDict[Hashable, RingAttention]] = OrderedDict()
Cached = TypeVar("Cached")


@dataclass(frozen=True, eq=False)
class MaskedAttention:
    """One call. It holds the mods' tensors, which a cached plan must not."""

    queries: Layout
    keys: Layout
    mask: AnyMask
    score_mod: TracedMod | None  # with the bias of an additive mask
    modifies_all_scores: bool
    travels: Travels = "keys"

    @classmethod
    def of(cls, queries: Layout, keys: Layout, mask: AnyMask, score_mod: Mod | None, like: Tensor) -> "MaskedAttention":
        """`like` has the dtype and device of the queries."""
        mods = [mod for mod in (score_mod, mask.add_bias) if mod is not None]

        def both(score: Tensor, *pair: Tensor) -> Tensor:
            for mod in mods:
                score = mod(score, *pair)
            return score

        traced = TracedMod.of(both, like.device, at_least_fp32(like.dtype)) if mods else None
        return cls(queries, keys, mask, traced, score_mod is not None)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that the ranks' plans follow from, but for the layouts of what every rank has."""
        layouts = {"keys": (self.queries, self.keys), "outputs": (self.keys,), "nothing": ()}[self.travels]
        runs = (x for layout in layouts for x in (layout.sizes, layout.owners))
        return digest(f"{self.mask.fingerprint} {self.modifies_all_scores} {self.travels}", *runs)

    @property
    def outline(self) -> str:
        """What the ranks must agree on. A score_mod's tensors do not change the plan, so they are not read."""
        return f"{self.fingerprint} {self.score_mod and self.score_mod.outline}"

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        transport: Transport,
        options: Options,
    ) -> Tensor:
        """q and the result are [local tokens, heads, dim]."""
        if self.travels != "keys":
            options = replace(options, head_parallel=1)

        def plan() -> RingAttention:
            with torch.inference_mode(False):
                mask = self.mask.build(self.modifies_all_scores)
                return RingAttention(self.queries, mask, transport, options, q.device, None, self.keys, self.travels)

        own_queries = digest("", self.queries.sizes, self.queries.owners) if self.travels == "nothing" else ""
        plans = _recall(_plans, getattr(transport, "group", transport), OrderedDict)
        ring = _recall(plans, (self.fingerprint, own_queries, options, q.device), plan)
        if ring.reads_mods or self.score_mod:
            sizes = self.mask.sizes
            mask_mod = self.mask.mod and self.mask.mod.with_tensors(Tensor.detach)
            scoring = replace(scoring, mods=Mods(mask_mod, self.score_mod, (sizes.queries, sizes.keys)))
        return ring(q[None], k[None], v[None], scoring).squeeze(0)


def _recall(cache: OrderedDict[Hashable, Cached], key: Hashable, make: Callable[[], Cached]) -> Cached:
    """The entry that has gone unused for longest makes room."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > _MOST_CACHED:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]
