"""Attention over a ring: head parallelism and the choice of kernel around the executor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ringspan.attention.cache import AttentionCache
from ringspan.attention.executor import Executor
from ringspan.comm.collectives import HeadExchange
from ringspan.comm.transport import SubTransport, Transport
from ringspan.kernels import choose_kernel
from ringspan.kernels.base import Kernel, Scoring
from ringspan.options import Options
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan


class RingAttention:
    """One rank's attention for one layout and mask. It plans once, and serves all layers."""

    def __init__(
        self, layout: Layout, mask: Mask, transport: Transport, options: Options, device: torch.device
    ) -> None:
        self.options = options
        self.kernel: Kernel[Any] | None = None  # that of the last call
        self.head_exchange = None
        if (degree := options.head_parallel) > 1:
            if layout.cp % degree:
                raise ValueError(f"head_parallel={degree} must divide cp={layout.cp}.")
            first = transport.rank - transport.rank % degree
            neighbours = range(first, first + degree)
            tokens = [layout.indices(rank) for rank in neighbours]
            self.head_exchange = HeadExchange.among(SubTransport(transport, neighbours), tokens, device)
            transport = SubTransport(transport, range(transport.rank % degree, layout.cp, degree))
            layout = layout.merged(degree)
        self.transport = transport
        self.plan = make_plan(layout, mask, transport.rank, options.route)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
        memo: AttentionCache | None = None,
    ) -> Tensor:
        """q and the result are [batch, local tokens, heads, dim]; sinks are [heads]."""
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in autocast_operands(q, k, v))
        heads, kv_heads, degree = q.shape[2], k.shape[2], self.options.head_parallel
        if heads % degree or (kv_heads % degree and degree % kv_heads):
            raise ValueError(
                f"head_parallel={degree} cannot share out {heads} heads with {kv_heads} K/V heads. "
                "Choose a degree that divides both; 1 always works."
            )
        # Each rank of a head-parallel group takes this many K/V heads in a pass.
        step = self.options.tile_kv_heads * degree
        if not 0 < step < kv_heads:
            return self._attend(q, k, v, scoring, sinks, memo)
        queries = step * (heads // kv_heads)
        qs, ks, vs = q.split(queries, dim=2), k.split(step, dim=2), v.split(step, dim=2)
        sink_parts = [None] * len(qs) if sinks is None else sinks.split(queries)
        passes = zip(qs, ks, vs, sink_parts, strict=True)
        return torch.cat([self._attend(q, k, v, scoring, sinks, memo) for q, k, v, sinks in passes], dim=2)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, memo: AttentionCache | None
    ) -> Tensor:
        if self.head_exchange is None:
            return self._execute(q, k, v, scoring, sinks, memo)
        exchange, degree = self.head_exchange, self.options.head_parallel
        if k.shape[2] < degree:
            k, v = (x.repeat_interleave(degree // k.shape[2], dim=2) for x in (k, v))
        if sinks is not None:
            sinks = sinks.chunk(degree)[exchange.transport.rank]
        out = self._execute(exchange.to_heads(q), exchange.to_heads(k), exchange.to_heads(v), scoring, sinks, memo)
        return exchange.to_tokens(out, q.shape[2])

    def _execute(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, memo: AttentionCache | None
    ) -> Tensor:
        if scoring.dropout:
            # The host's generator, because checkpointing restores it and no device has to be awaited.
            draw = int(torch.randint(2**62, (), device="cpu"))
            scoring = replace(scoring, seed=draw + self.transport.names[self.transport.rank])
        tiles = [self.plan.local, *(stage.tiles for stage in self.plan.stages)]
        self.kernel = choose_kernel(q, v, scoring, self.options.kernel, tiles)
        return Executor(self.plan, self.transport, self.kernel, scoring)(q, k, v, sinks, memo)


def autocast_operands(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as torch's own attention does. Under autocast, RoPE leaves q and k wider than v."""
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
