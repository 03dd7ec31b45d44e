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
    """One rank's attention for one layout and mask. It plans once, and serves all layers.

    Under head parallelism, consecutive ranks first trade their tokens of all heads for the group's
    tokens of some heads. A ring then joins the ranks that have the same heads:

        cp = 4, head_parallel = 2     first half of the heads     second half
        tokens of ranks 0 and 1            rank 0  <--- trade --->  rank 1
                                             | ring                   | ring
        tokens of ranks 2 and 3            rank 2  <--- trade --->  rank 3
    """

    def __init__(
        self, layout: Layout, mask: Mask, transport: Transport, options: Options, device: torch.device
    ) -> None:
        self.options = options
        self.kernel: Kernel[Any] | None = None  # that of the last call
        self.head_exchange = None
        if (degree := options.head_parallel) > 1:
            if layout.cp % degree:
                raise ValueError(f"head_parallel={degree} must divide cp={layout.cp}.")
            place_in_group = transport.rank % degree
            group = range(transport.rank - place_in_group, transport.rank - place_in_group + degree)
            tokens = [layout.indices(rank) for rank in group]
            self.head_exchange = HeadExchange.among(SubTransport(transport, group), tokens, device)
            transport = SubTransport(transport, range(place_in_group, layout.cp, degree))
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
        cache: AttentionCache | None = None,
    ) -> Tensor:
        """q and the result are [batch, local tokens, heads, dim]; sinks are [heads]."""
        # Fused kernels assume a stride of 1 along dim, and do not check it.
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in autocast_operands(q, k, v))
        heads, kv_heads, degree = q.shape[2], k.shape[2], self.options.head_parallel
        if heads % degree or (kv_heads % degree and degree % kv_heads):
            raise ValueError(
                f"head_parallel={degree} cannot share out {heads} heads with {kv_heads} K/V heads. "
                "Choose a degree that divides both; 1 always works."
            )
        kv_heads_per_pass = self.options.tile_kv_heads * degree  # each rank of a group then gets `tile_kv_heads`
        if not 0 < kv_heads_per_pass < kv_heads:
            return self._attend(q, k, v, scoring, sinks, cache)

        heads_per_pass = kv_heads_per_pass * (heads // kv_heads)
        q_parts = q.split(heads_per_pass, dim=2)
        k_parts, v_parts = k.split(kv_heads_per_pass, dim=2), v.split(kv_heads_per_pass, dim=2)
        sink_parts = [None] * len(q_parts) if sinks is None else sinks.split(heads_per_pass)
        passes = zip(q_parts, k_parts, v_parts, sink_parts, strict=True)
        return torch.cat([self._attend(q, k, v, scoring, sinks, cache) for q, k, v, sinks in passes], dim=2)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, cache: AttentionCache | None
    ) -> Tensor:
        """The ring, inside the trade of tokens for heads if there is one."""
        if self.head_exchange is None:
            return self._run_ring(q, k, v, scoring, sinks, cache)
        exchange, degree = self.head_exchange, self.options.head_parallel
        if k.shape[2] < degree:  # every rank of the group needs a K/V head
            k, v = (x.repeat_interleave(degree // k.shape[2], dim=2) for x in (k, v))
        if sinks is not None:
            sinks = sinks.chunk(degree)[exchange.transport.rank]
        out = self._run_ring(exchange.to_heads(q), exchange.to_heads(k), exchange.to_heads(v), scoring, sinks, cache)
        return exchange.to_tokens(out, q.shape[2])

    def _run_ring(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, cache: AttentionCache | None
    ) -> Tensor:
        if scoring.dropout:
            # The host's generator, because checkpointing restores it and no device has to be awaited.
            draw = int(torch.randint(2**62, (), device="cpu"))
            scoring = replace(scoring, seed=draw + self.transport.names[self.transport.rank])
        self.kernel = choose_kernel(q, v, scoring, self.options.kernel, self.plan.all_tiles)
        return Executor(self.plan, self.transport, self.kernel, scoring)(q, k, v, sinks, cache)


def autocast_operands(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as torch's own attention does. Under autocast, RoPE leaves q and k wider than v."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):  # meta has no autocast to ask about
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
