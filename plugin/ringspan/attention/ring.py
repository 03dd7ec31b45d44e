"""Attention over a ring: passes over the heads, head parallelism and the choice of kernel around the executor."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.attention.autograd import RingFunction, sink_gradient
from ringspan.attention.cache import AttentionCache
from ringspan.attention.executor import Executor, MergingExecutor
from ringspan.attention.heads import HeadWeights, Pass, passes
from ringspan.attention.latent import value_dim
from ringspan.attention.operands import Operands
from ringspan.attention.selection import numbers_by_arrival, sorted_without_repeats
from ringspan.comm.collectives import HeadExchange
from ringspan.comm.host_memory import Offloader
from ringspan.comm.timeline import named
from ringspan.comm.transport import SubTransport, Transport
from ringspan.kernels import choose_kernel
from ringspan.kernels.base import MOST_VALUES, Kernel, Scoring
from ringspan.kernels.biased import BiasedKernel
from ringspan.options import Options
from ringspan.schedule.layout import Layout, runs_of
from ringspan.schedule.mask import Mask
from ringspan.schedule.pacing import make_timetable
from ringspan.schedule.plan import make_local_plan, make_plan
from ringspan.schedule.tiles import Tiles

# Bytes of a shard's queries. Above this, `offload` with `tile_kv_heads` also parks q, k, v and the output.
MOST_KEPT_QUERIES = 2**32
# What goes from rank to rank. The outputs do if every rank has all queries, and nothing if every rank has all keys.
Travels = Literal["keys", "outputs", "nothing"]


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
        self,
        layout: Layout,
        mask: Mask,
        transport: Transport,
        options: Options,
        device: torch.device,
        offloader: Offloader | None = None,
        key_layout: Layout | None = None,
        travels: Travels = "keys",
    ) -> None:
        self.options, self._offloader = options, offloader
        self.kernel: Kernel[Any] | None = None  # that of the last call
        self._kernels_for_plan: dict[Kernel[Any], Kernel[Any]] = {}  # so that a recompute rounds as its forward did
        self._key_places: Tensor | None = None  # for a position bias
        self._executor_class = MergingExecutor if travels == "outputs" else Executor
        self.head_exchange = self._key_exchange = None
        if (degree := options.head_parallel) > 1:
            if layout.cp % degree:
                raise ValueError(f"head_parallel={degree} must divide cp={layout.cp}.")
            place_in_group = transport.rank % degree
            group = range(transport.rank - place_in_group, transport.rank - place_in_group + degree)
            members = SubTransport(transport, group)
            self.head_exchange = self._key_exchange = HeadExchange.among(
                members, [runs_of(layout, rank) for rank in group], device
            )
            if key_layout:
                self._key_exchange = HeadExchange.among(members, [runs_of(key_layout, rank) for rank in group], device)
                key_layout = key_layout.merged(degree)
            transport = SubTransport(transport, range(place_in_group, layout.cp, degree))
            layout = layout.merged(degree)
        self.transport, self._tokens, self._device = transport, sum(layout.doc_lengths), device
        self._common_keys = mask.common.count if mask.common else 0
        self._layout, self.reads_mods = layout, bool(mask.irregular)
        with named("plan"):
            if travels == "keys":
                self.plan = make_plan(layout, mask, transport.rank, options.route, key_layout)
            else:
                self.plan = make_local_plan(layout, mask, transport.rank, key_layout or layout)
            self.timetable = make_timetable(self.plan, key_layout or layout, mask)

    @cached_property
    def pairs(self) -> float:
        """The pairs of a query and a key that this rank computes, on average over all heads."""
        tiles = Tiles(torch.cat([each.table for each in (*self.plan.all_tiles, *self.plan.irregular_tiles)]))
        return tiles.work / self.options.head_parallel

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
        cache: AttentionCache | None = None,
        expansion: Tensor | None = None,
    ) -> Tensor:
        """q and the result are [batch, local tokens, heads, dim]. `Operands` explains sinks and expansion."""
        q, k, v = map(_as_kernels_need, autocast_operands(q, k, v))
        scoring, parts = self._in_order_of_arrival(scoring), self._passes([q], [k, v], HeadWeights(sinks, expansion))
        offloader = self._offloader if len(parts) > 1 and q.nbytes > MOST_KEPT_QUERIES else None
        outputs: list[Tensor] = []
        captured = scoring.mods.tensors if scoring.mods else []
        for (q_part,), kv, weights in parts:
            scoring = self._placed(scoring, sum(out.shape[2] for out in outputs), q_part.shape[2])
            q_part, (k_part, v_part) = self._to_heads(q_part), map(self._kv_to_heads, kv)
            executor = self._executor(q_part, v_part, weights, scoring)
            out = RingFunction.apply(q_part, k_part, v_part, *weights, executor, cache, offloader, *captured)
            outputs.append(self._to_tokens(out))
        return _joined(outputs)

    def forward(self, operands: Operands, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp, with no autograd: for a caller that keeps them and calls `backward`."""
        q, k, v, sinks, expansion = operands.map_tokens(_as_kernels_need)
        results = []
        for (q_part,), kv, weights in self._passes([q], [k, v], HeadWeights(sinks, expansion)):
            q_part, (k_part, v_part) = self._to_heads(q_part), map(self._kv_to_heads, kv)
            out, lse = self._executor(q_part, v_part, weights, scoring).forward(q_part, k_part, v_part, *weights)
            results.append([self._to_tokens(out), self._to_tokens(lse)])
        out, lse = map(_joined, zip(*results, strict=True))
        return out, lse

    def backward(self, grad: Tensor, operands: Operands, out: Tensor, lse: Tensor, scoring: Scoring) -> Operands:
        """The gradients of the operands."""
        q, k, v, sinks, expansion = operands.map_tokens(_as_kernels_need)
        results = []
        expansion_grads: list[Tensor] = []
        for by_query, kv, weights in self._passes([grad, q, out, lse], [k, v], HeadWeights(None, expansion)):
            grad_part, q_part, out_part, lse_part = map(self._to_heads, by_query)
            k_part, v_part = map(self._kv_to_heads, kv)
            executor = self._executor(q_part, v_part, weights, scoring)
            grads = executor.backward(grad_part, q_part, k_part, v_part, out_part, lse_part, weights.expansion)
            dq, *dkv = map(self._to_tokens, grads[:3])
            results.append([dq, *(_sum_of_copies(dx, kv[0].shape[2]) for dx in dkv)])
            expansion_grads += map(self._among_the_groups_heads, grads[3:])

        dqs, dks, dvs = zip(*results, strict=True)
        dsinks = None if sinks is None else sink_gradient(grad, out, lse, sinks)
        if expansion is None:
            return Operands(_joined(dqs), _joined(dks), _joined(dvs), dsinks)
        dk, dv = torch.stack(dks).sum(0), torch.stack(dvs).sum(0)  # every pass has used the whole latent
        return Operands(_joined(dqs), dk, dv, dsinks, torch.cat(expansion_grads, dim=1))

    def _in_order_of_arrival(self, scoring: Scoring) -> Scoring:
        """A caller selects keys by their places in the row, for this rank's tokens."""
        if (selected := scoring.selected) is None:
            return scoring
        selected = self.head_exchange.gather(selected[None])[0] if self.head_exchange else selected
        return replace(scoring, selected=sorted_without_repeats(self._numbers_by_arrival[selected]))

    @cached_property
    def _numbers_by_arrival(self) -> Tensor:
        return numbers_by_arrival(self.plan.keys(), self._tokens, self._common_keys, self._device)

    def _placed(self, scoring: Scoring, first_head: int, heads: int) -> Scoring:
        """Tell any mods which heads, queries and keys this rank has in a pass."""
        if scoring.mods is None:
            return scoring
        numbers = torch.arange(first_head, first_head + heads, device=self._device)
        if self.head_exchange:
            numbers = numbers.chunk(self.options.head_parallel)[self.head_exchange.transport.rank]
        queries, keys = self._token_numbers
        return replace(scoring, mods=replace(scoring.mods, heads=numbers, queries=queries, keys=keys))

    @cached_property
    def _token_numbers(self) -> tuple[Tensor, Tensor]:
        queries, keys = runs_of(self._layout, self.transport.rank), self.plan.keys()
        with torch.inference_mode(False):  # a later backward may save them
            return queries.expanded(self._device), keys.expanded(self._device)

    def _passes(self, by_query: list[Tensor], by_key: list[Tensor], weights: HeadWeights) -> list[Pass]:
        """Each with the weights of the heads that this rank gets in the trade."""
        parts = passes(by_query, by_key, weights, self.options)
        if self.head_exchange is None:
            return parts
        place, degree = self.head_exchange.transport.rank, self.options.head_parallel
        return [part._replace(weights=part.weights.map(lambda x: x.chunk(degree, dim=-1)[place])) for part in parts]

    def _among_the_groups_heads(self, weight_grad: Tensor) -> Tensor:
        """With zeros for the heads of the other ranks in the trade."""
        if self.head_exchange is None:
            return weight_grad
        place, width = self.head_exchange.transport.rank, weight_grad.shape[-1]
        return pad(weight_grad, (place * width, (self.options.head_parallel - 1 - place) * width))

    def _to_heads(self, x: Tensor) -> Tensor:
        return self.head_exchange.to_heads(x) if self.head_exchange else x

    def _kv_to_heads(self, x: Tensor) -> Tensor:
        """Every rank of the group needs a K/V head."""
        copies = self.options.head_parallel // x.shape[2]
        x = x.repeat_interleave(copies, dim=2) if copies > 1 else x
        if not (self.head_exchange and self._common_keys):
            return self._key_exchange.to_heads(x) if self._key_exchange else x
        own, common = x.split([x.shape[1] - self._common_keys, self._common_keys], dim=1)
        common = common.chunk(self.options.head_parallel, dim=2)[self.head_exchange.transport.rank]  # it needs no trade
        return torch.cat([self._to_heads(own), common], dim=1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        return self.head_exchange.to_tokens(x, x.shape[2] * self.options.head_parallel) if self.head_exchange else x

    def _executor(self, q: Tensor, v: Tensor, weights: HeadWeights, scoring: Scoring) -> Executor:
        if weights.expansion is not None:  # the kernel is chosen for the values that it will get
            v = v.new_empty(1).expand(*q.shape[:3], value_dim(q, v, weights.expansion))
        bias, name, irregular_kernel = scoring.bias, self.options.kernel, None
        if scoring.mods and (irregular := self.plan.irregular_tiles):
            irregular_kernel = choose_kernel(q, v, scoring, name, irregular)
        regular = replace(scoring, mods=None) if scoring.mods else scoring
        self.kernel = choose_kernel(bias.split(q)[0] if bias else q, v, regular, name, self.plan.all_tiles)
        if self.options.kernel == "auto":
            if self.kernel not in self._kernels_for_plan:
                self._kernels_for_plan[self.kernel] = self.kernel.for_plan(self._tokens)
            self.kernel = self._kernels_for_plan[self.kernel]
        if bias:
            if self._key_places is None:  # the rank's own come last
                self._key_places = bias.places[self.plan.keys().expanded()]
            own = self._key_places[len(self._key_places) - q.shape[1] :]
            self.kernel = BiasedKernel(self.kernel, bias, own, self._key_places)
        if scoring.dropout:
            # The host's generator, because checkpointing restores it and no device has to be awaited.
            draw = int(torch.randint(2**62, (), device="cpu"))
            scoring = replace(scoring, seed=draw + self.transport.names[self.transport.rank])
        return self._executor_class(self.timetable, self.transport, self.kernel, scoring, irregular_kernel)


def autocast_operands(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as torch's own attention does. Under autocast, RoPE leaves q and k wider than v."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):  # meta has no autocast to ask about
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)


def _as_kernels_need(x: Tensor) -> Tensor:
    """They assume a stride of 1 along dim. A call on some tokens of a large tensor must also span little memory."""
    spans_little = x.numel() <= MOST_VALUES or x.stride(1) > x.stride(2)
    return x if x.stride(-1) == 1 and spans_little else x.contiguous()


def _joined(parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _sum_of_copies(grad: Tensor, kv_heads: int) -> Tensor:
    return grad if grad.shape[2] == kv_heads else grad.unflatten(2, (kv_heads, -1)).sum(3)
