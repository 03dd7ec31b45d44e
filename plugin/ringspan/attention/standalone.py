"""`ringspan.ring_attention`: attention alone, for models that are not from Hugging Face."""

import warnings
from dataclasses import dataclass
from enum import IntEnum
from typing import Unpack
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.attention.masked import MaskedAttention
from ringspan.attention.ring import RingAttention, autocast_operands
from ringspan.comm.agreement import require_agreement
from ringspan.comm.transport import Transport, as_transport
from ringspan.errors import PerformanceWarning
from ringspan.kernels.base import Scoring
from ringspan.options import OptionArguments, Options
from ringspan.schedule.any_mask import AnyMask, MaskArgument, documents
from ringspan.schedule.blocks import Sizes
from ringspan.schedule.layout import Layout, has_sub_rings, repeated
from ringspan.schedule.mask import Mask
from ringspan.schedule.traced import Mod

# A layout's plans last as long as the layout does.
_planned: WeakKeyDictionary[Layout, dict[object, RingAttention]] = WeakKeyDictionary()


class _Causal(IntEnum):
    """The default of `causal`. It equals True, but can be told from a caller's own True."""

    WITHOUT_A_MASK = True


@dataclass(frozen=True)
class _Limits:
    """What limits a query's keys. Ranks are compared by these fields, and they key the cache of plans."""

    causal: bool
    window: int | None

    def problem(self) -> str | None:
        if self.window is not None and (not isinstance(self.window, int) or self.window < 1):
            return f"window must be None or a whole number of at least 1, not {self.window!r}."
        return None


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    group: ProcessGroup | Transport | None,
    causal: bool | _Causal = _Causal.WITHOUT_A_MASK,
    window: int | None = None,
    scale: float | None = None,
    *,
    mask: MaskArgument | None = None,
    score_mod: Mod | None = None,
    **options: Unpack[OptionArguments],
) -> Tensor:
    """Exact, differentiable attention over a sequence whose tokens are sharded across the ranks of a ring.

    Every rank of `group` calls it, with its local tokens and otherwise the same arguments. Pass the same
    layout object to every layer: its first use compares the ranks and builds the plan.

    Args:
        q: [batch, heads, local tokens, dim], for the tokens of `layout.indices(rank)`.
        k: [batch, K/V heads, local tokens, dim]. The K/V heads must divide the heads.
        v: [batch, K/V heads, local tokens, V dim]. Its dim may differ from that of q and k.
        layout: Which rank holds each token, from `Layout.zigzag`, `contiguous` or `balanced`. Its documents
            do not see each other. All sequences of the batch have this layout.
        group: The ring's process group, such as `init_mesh(cp=N).get_group("cp")`, or None for the
            default group.
        causal: Whether a query sees only itself and earlier keys. The default is true, but false with a `mask`.
        window: How many keys a query sees, itself included; without `causal`, that many in each
            direction. None is the full document.
        scale: What query-key products are multiplied by. None is 1 / sqrt(dim).
        mask: A FlexAttention `mask_mod(b, h, q_idx, kv_idx)` or `BlockMask`, or a boolean or additive tensor that
            broadcasts to [batch, heads, all tokens, all tokens]. It is over the full sequence, and hides keys on top
            of the documents, `causal` and `window`. A query that sees no key gets zeros.
        score_mod: A FlexAttention `score_mod(score, b, h, q_idx, kv_idx)`, such as ALiBi. A trainable tensor that it
            reads gets the gradient from this rank's share of the work, as a weight does.
        **options: See `help(ringspan.options.Options)`. `route`, `head_parallel`, `kernel` and
            `tile_kv_heads` act here. The others apply to models, and have no effect.

    Returns:
        [batch, heads, local tokens, V dim]: the output for this rank's queries.

    Raises:
        ValueError: An argument or option is invalid, or the shapes do not fit each other or the layout.
        UnsupportedError: The kernel that `kernel` names cannot run this call, or a mod branches on its arguments.
        RingError: The ranks were given different arguments, or one of them did not answer.
    """
    transport, settings = as_transport(group), Options.parse(options)
    if not isinstance(layout, Layout):
        raise ValueError(f"layout must come from Layout.zigzag, contiguous or balanced, not be {layout!r}.")
    limits = _Limits(mask is None if causal is _Causal.WITHOUT_A_MASK else bool(causal), window)
    problem = (
        _group_problem(layout, transport) or limits.problem() or _tensor_problem(q, k, v, layout.counts[transport.rank])
    )

    if mask is not None or score_mod is not None:
        call = None
        if not problem:
            try:
                call = _read(q, layout, limits, mask, score_mod)
            except ValueError as error:
                problem = str(error)
        # At every call, because one rank's mask may have changed while the others find their plans cached.
        _compare_ranks(q, k, v, layout, transport, (call and call.outline, scale, settings), problem)
        if call is None:
            raise ValueError(problem)
        flat_q, flat_k, flat_v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = call(
            flat_q, flat_k, flat_v, Scoring(q.shape[-1] ** -0.5 if scale is None else scale), transport, settings
        )
        return out.unflatten(0, (len(q), q.shape[2])).transpose(1, 2)

    rings, key = _planned.setdefault(layout, {}), (group, limits, settings, q.device)
    is_first_use = key not in rings
    if is_first_use:  # before this rank raises, so that the others hear of its problem
        _compare_ranks(q, k, v, layout, transport, (limits, scale, settings), problem)
    if problem:
        raise ValueError(problem)
    if is_first_use:
        intervals = Mask.documents(layout.doc_lengths, limits.causal, limits.window)
        if settings.route == "neighbour" and has_sub_rings(layout):
            warnings.warn(
                'route="neighbour" takes every block around the entire ring, so the ranks of a sub-ring wait for each '
                "other. Make the layout with Layout.zigzag(..., sub_rings=False), which can be twice as fast.",
                PerformanceWarning,
                stacklevel=1,
            )
        rings[key] = RingAttention(layout, intervals, transport, settings, q.device)

    scoring = Scoring(q.shape[-1] ** -0.5 if scale is None else scale)
    # The ring works token-major: [batch, tokens, heads, dim].
    return rings[key](q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scoring).transpose(1, 2)


def _read(
    q: Tensor, layout: Layout, limits: _Limits, mask: MaskArgument | None, score_mod: Mod | None
) -> MaskedAttention:
    """Sequences may differ in their masks, so they lie end to end."""
    tokens, sequences = sum(layout.doc_lengths), repeated(layout, len(q))
    regions = documents(layout.doc_lengths, limits.causal, limits.window)
    read = AnyMask.read(mask, Sizes(len(q), q.shape[1], tokens, tokens), regions, q.device)
    return MaskedAttention.of(sequences, sequences, read, score_mod, q)


def _group_problem(layout: Layout, transport: Transport) -> str | None:
    if layout.cp != transport.size:
        return f"The layout is for cp={layout.cp}, but the group has {transport.size} ranks."
    return None


def _tensor_problem(q: Tensor, k: Tensor, v: Tensor, tokens: int) -> str | None:
    shapes = f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        return f"q, k and v must be [batch, heads, local tokens, dim], but {shapes}."
    if q.shape[2] != tokens or k.shape[2] != tokens:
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
    """Raise on all ranks if they differ, which would otherwise hang the ring."""
    values = {
        "whether their arguments are valid": problem is None,
        "their layouts": torch.cat([layout.sizes, layout.owners, layout.sizes.new_tensor(layout.doc_lengths)]),
        "the shapes or dtypes of q, k and v": [(x.shape[:2], x.shape[3:], x.dtype, x.requires_grad) for x in (q, k, v)],
        "the mask's arguments, scale or the options": settings,
    }
    require_agreement(
        values, transport, q.device, problem or "Call ring_attention with matching arguments on all ranks."
    )
