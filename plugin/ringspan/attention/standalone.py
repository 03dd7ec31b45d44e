"""`ringspan.ring_attention`: attention alone, for models that are not from Hugging Face."""

from typing import Unpack
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.attention.ring import RingAttention, autocast_operands
from ringspan.comm.agreement import require_agreement
from ringspan.comm.transport import Transport, as_transport
from ringspan.kernels.base import Scoring
from ringspan.options import OptionArguments, Options
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask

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
    **options: Unpack[OptionArguments],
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
