"""Attention over a ring: the checks, head parallelism and choice of kernel around the executor."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.engine.agreement import require_agreement
from ringspan.engine.collectives import HeadExchange
from ringspan.engine.executor import Executor, Memo
from ringspan.engine.layout import Layout
from ringspan.engine.mask import Mask
from ringspan.engine.plan import make_plan
from ringspan.engine.transport import SubTransport, Transport, as_transport
from ringspan.kernels import choose_kernel
from ringspan.kernels.base import Scoring
from ringspan.options import Options


class RingAttention:
    """One rank's attention for one layout and mask. It plans once, and serves all layers."""

    def __init__(
        self, layout: Layout, mask: Mask, transport: Transport, options: Options, device: torch.device
    ) -> None:
        self.options = options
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
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None = None, memo: Memo | None = None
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
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, memo: Memo | None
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
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None, memo: Memo | None
    ) -> Tensor:
        if scoring.dropout:
            # The host's generator, because checkpointing restores it and no device has to be awaited.
            draw = int(torch.randint(2**62, (), device="cpu"))
            scoring = replace(scoring, seed=draw + self.transport.names[self.transport.rank])
        tiles = [self.plan.local, *(stage.tiles for stage in self.plan.stages)]
        executor = Executor(
            self.plan, self.transport, choose_kernel(q, v, scoring, self.options.kernel, tiles), scoring
        )
        if not (self.options.offload and memo):
            return executor(q, k, v, sinks, memo)

        if memo.results and not memo.recording:
            out, lse = memo.results[0]
            memo.results[0] = out.to(q.device, non_blocking=True), lse.to(q.device, non_blocking=True)
        result = executor(q, k, v, sinks, memo)
        if memo.results and memo.recording:
            out, lse = memo.results[-1]
            memo.results[-1] = to_host(out), to_host(lse)
        return result


def to_host(tensor: Tensor) -> Tensor:
    """A copy in pinned memory that the host does not wait for. Only the device's own stream may read it."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


_planned: WeakKeyDictionary[Layout, dict[object, RingAttention]] = WeakKeyDictionary()


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    group: ProcessGroup | Transport | None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    **options: object,
) -> Tensor:
    """Exact attention over a row that `layout` spreads over the ranks of `group`.

    q and the result are [batch, heads, local tokens, dim]. k and v may have fewer heads, and v
    another dim. Documents do not see each other. `window=w` lets a query see w keys, its own
    included; without `causal`, that many in each direction. `options` are those of `parallelize`.

    Pass the same layout object to every layer: its first use compares the ranks and builds the plan.
    """
    transport, settings = as_transport(group), Options.parse(options)
    if not isinstance(layout, Layout):
        raise ValueError(f"layout must come from Layout.zigzag or Layout.contiguous, not be {layout!r}.")
    problem = _problem(q, k, v, layout, transport, window)
    planned, key = _planned.setdefault(layout, {}), (group, causal, window, settings, q.device)
    if key not in planned:
        _compare_ranks(q, k, v, layout, transport, (causal, window, scale, settings), problem)
    if problem:
        raise ValueError(problem)
    if key not in planned:
        mask = Mask.documents(layout.doc_lengths, causal, window)
        planned[key] = RingAttention(layout, mask, transport, settings, q.device)
    scoring = Scoring(q.shape[-1] ** -0.5 if scale is None else scale)
    return planned[key](q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scoring).transpose(1, 2)


def _problem(q: Tensor, k: Tensor, v: Tensor, layout: Layout, transport: Transport, window: int | None) -> str | None:
    shapes = f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if layout.cp != transport.size:
        return f"The layout is for cp={layout.cp}, but the group has {transport.size} ranks."
    if window is not None and (not isinstance(window, int) or window < 1):
        return f"window must be None or a whole number of at least 1, not {window!r}."
    if not q.ndim == k.ndim == v.ndim == 4:
        return f"q, k and v must be [batch, heads, local tokens, dim], but {shapes}."
    if {q.shape[2], k.shape[2]} != {tokens := layout.counts[transport.rank]}:
        return f"The layout gives this rank {tokens} tokens, but {shapes}. Select them with `layout.indices(rank)`."
    if k.shape[:3] != v.shape[:3] or (len(q), q.shape[3]) != (len(k), k.shape[3]):
        return f"k must match q in batch and dim, and v in all but dim, but {shapes}."
    if 0 in (*q.shape[:2], k.shape[1], q.shape[3], v.shape[3]):
        return f"Batch, heads and dim must not be empty, but {shapes}."
    if q.shape[1] % k.shape[1]:
        return f"The K/V heads must divide the query heads, but {shapes}."
    if len({(x.dtype, x.device) for x in autocast_operands(q, k, v)}) > 1 or not q.is_floating_point():
        found = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        return f"q, k and v must have one floating dtype and one device, not {found}."
    return None


def _compare_ranks(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, transport: Transport, settings: object, problem: str | None
) -> None:
    values = {
        "whether their arguments are valid": problem is None,
        "their layouts": torch.cat([layout.sizes, layout.owners, layout.sizes.new_tensor(layout.doc_lengths)]),
        "the shapes or dtypes of q, k and v": [(x.shape[:2], x.shape[3:], x.dtype, x.requires_grad) for x in (q, k, v)],
        "causal, window, scale or the options": settings,
    }
    require_agreement(values, transport, q.device, problem or "Call ring_attention alike on all ranks.")


def autocast_operands(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as torch's own attention does. Under autocast, RoPE leaves q and k wider than v."""
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
