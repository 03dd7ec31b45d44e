"""The attention of all layers on one shard: a plan for each mask, and the results that a recompute will want."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from functools import partial
from math import inf

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.attention.cache import AttentionCache
from ringspan.attention.latent import value_dim
from ringspan.attention.operands import Operands
from ringspan.attention.ring import RingAttention
from ringspan.comm.host_memory import Offloader
from ringspan.kernels.base import Scoring
from ringspan_patches.model.masks import MaskFunction


class ShardAttention:
    def __init__(
        self,
        plan: Callable[[nn.Module, MaskFunction], RingAttention],
        has_spare: bool,
        keep: bool,
        checkpoints: bool,
        offloader: Offloader | None,
        recomputed: Container[nn.Module] | None = None,
    ) -> None:
        """With `has_spare`, the shard's last token takes no part. `checkpoints` says that the model is known to.

        `recomputed` has the modules that the backward will run again, if they are known. No other's results are kept.
        """
        self._recomputed = recomputed
        self._plan, self._has_spare, self._checkpoints = plan, has_spare, checkpoints
        self._rings: dict[MaskFunction, RingAttention] = {}
        self._keep = keep and torch.is_grad_enabled()
        self._caches: dict[nn.Module, AttentionCache] = defaultdict(partial(AttentionCache, offloader))
        self._calls: Counter[nn.Module] = Counter()
        self._is_finished = False
        self._work: list[tuple[RingAttention, float, tuple[int, int, int]]] = []  # by call, without recomputes

    @property
    def kernel_names(self) -> set[str]:
        return {ring.kernel.name for ring in self._rings.values() if ring.kernel}

    def work(self) -> Iterator[tuple[float, tuple[int, int, int]]]:
        """For each call in the forward: its pairs of a query and a key, and its heads, key width and value width."""
        return ((min(ring.pairs, most_pairs), sizes) for ring, most_pairs, sizes in self._work)

    def __call__(
        self, layer: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring, may_keep: bool = True
    ) -> Tensor:
        q, k, v, sinks, expansion = operands.map_tokens(self._without_spare)
        cache = self.cache_of(layer) if may_keep else None
        return self._with_spare(
            self._noting_work(layer, mask, operands, scoring)(q, k, v, scoring, sinks, cache, expansion)
        )

    def forward(
        self, layer: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """For a compiled layer, which keeps the output and the log-sum-exp itself."""
        ring = self._noting_work(layer, mask, operands, scoring)
        run_ring = partial(ring.forward, operands.map_tokens(self._without_spare), scoring)
        cache = self.cache_of(layer) if self._checkpoints else None
        out, lse = cache.recall_or(run_ring) if cache else run_ring()
        if cache and cache.recording:  # the compiler may write over what it gets, while a kept result must last
            out, lse = out.clone(), lse.clone()
        return self._with_spare(out), self._with_spare(lse)

    def backward(
        self,
        layer: nn.Module,
        mask: MaskFunction,
        grad: Tensor,
        operands: Operands,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> Operands:
        grad, out, lse = map(self._without_spare, (grad, out, lse))
        grads = self._ring(layer, mask).backward(grad, operands.map_tokens(self._without_spare), out, lse, scoring)
        return grads.map_tokens(self._with_spare)

    def kept_or(self, indexer: nn.Module, select: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """An indexer's selection, which a recompute does not work out again."""
        cache = self.cache_of(indexer)
        return cache.recall_or(select) if cache else select()

    def finish(self) -> None:
        """The forward is over. Any later attention is a checkpoint's recompute."""
        self._keep, self._is_finished = False, True
        # A layer that ran twice could not tell which of its results a recompute wants.
        self._caches = {layer: cache for layer, cache in self._caches.items() if self._calls[layer] == 1}
        for cache in self._caches.values():
            cache.recording = False

    def _ring(self, layer: nn.Module, mask: MaskFunction) -> RingAttention:
        if mask not in self._rings:
            self._rings[mask] = self._plan(layer, mask)
        return self._rings[mask]

    def _noting_work(self, layer: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> RingAttention:
        ring, q = self._ring(layer, mask), operands.q
        if not self._is_finished:
            most_pairs = inf if scoring.selected is None else scoring.selected.numel()
            sizes = q.shape[2], q.shape[3], value_dim(q, operands.v, operands.expansion)
            self._work.append((ring, most_pairs, sizes))
        return ring

    def cache_of(self, layer: nn.Module) -> AttentionCache | None:
        if not self._keep or (self._recomputed is not None and layer not in self._recomputed):
            return self._caches.get(layer)
        self._calls[layer] += 1
        return self._caches[layer]

    def _without_spare(self, x: Tensor) -> Tensor:
        return x[:, :-1] if self._has_spare else x

    def _with_spare(self, x: Tensor) -> Tensor:
        return pad(x, (0, 0) * (x.ndim - 2) + (0, 1)) if self._has_spare else x
