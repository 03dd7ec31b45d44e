"""Attention on sharded tensors, under any mask. The fewest bytes decide what travels:

queries             keys                runs as
sharded             sharded             the ring
any                 plain or few        local calls against all keys, as for a text prompt
plain or few        sharded             local calls against each rank's keys, merged by log-sum-exp
"""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from ringspan.attention.masked import MaskedAttention
from ringspan.attention.ring import Travels, autocast_operands
from ringspan.comm.agreement import require_agreement
from ringspan.kernels.base import Scoring
from ringspan.options import Options
from ringspan.schedule.any_mask import AnyMask, MaskArgument, all_pairs
from ringspan.schedule.blocks import Sizes
from ringspan.schedule.layout import Layout, from_owners, on_one_rank, repeated
from ringspan.schedule.traced import Mod
from ringspan.sharded.fallback import gathered
from ringspan.sharded.form import Form
from ringspan.sharded.local_attention import local_queries
from ringspan.sharded.spread import ShardGroup, Spread
from ringspan.sharded.tensor import ShardedTensor, all_plain, part_of_any, strides_of, wrap

_OFF_THE_RING = "Attention whose sequence axis is not sharded, or whose mask is,"
_layouts = WeakIdKeyDictionary()  # by a spread's owners, which most layers share


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: MaskArgument | None = None,
    causal: bool = False,
    score_mod: Mod | None = None,
    scale: float,
    dropout: float = 0.0,
    shares_gradients: bool = False,
) -> Tensor:
    """Attention on [batch, heads, tokens, dim], of which at least one is sharded. The result is sharded as `query` is.

    `mask` is a `mask_mod`, a `BlockMask`, or a boolean or additive tensor. Trainable tensors that `score_mod` captures
    get this rank's share of their gradient, so pass them through `ShardGroup.use`, or set `shares_gradients`.
    """
    ring = _group_of(query, key, value)
    query, key, value = autocast_operands(query, key, value)
    if isinstance(mask, ShardedTensor) and _is_key_padding(mask):
        mask = mask.full_tensor()
    query, key, value = (x if _has_sharded_sequences(x) else gathered(x, _OFF_THE_RING) for x in (query, key, value))
    travels = _what_travels(query, key, value, ring)

    if travels == "nothing":
        key, value = all_plain((key, value))
    # torch's own kernel takes these as they are, and the ring would need all of a sharded or trainable mask.
    is_trained = isinstance(mask, Tensor) and mask.requires_grad and torch.is_grad_enabled()
    is_dense = is_trained or isinstance(mask, ShardedTensor)
    is_sdpa = score_mod is None and (mask is None or isinstance(mask, Tensor)) and not causal
    if is_sdpa and isinstance(query, ShardedTensor) and (travels == "nothing" or (is_dense and travels == "keys")):
        sdpa = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=query.shape[1] != key.shape[1])
        return local_queries(sdpa, query, key, value, cast(Tensor | None, mask), False, dropout)
    if travels == "nothing" and not isinstance(query, ShardedTensor):
        travels, key, value = "outputs", *_dealt(key, value, ring)  # so that each rank still has a share of the work
    if isinstance(mask, Tensor):
        mask = ring.use(gathered(mask, _OFF_THE_RING))

    q_form = query.form if isinstance(query, ShardedTensor) and travels != "outputs" else None
    k_form = None if travels == "nothing" else next(x.form for x in (key, value) if isinstance(x, ShardedTensor))
    sizes = Sizes(len(query), query.shape[1], query.shape[2], key.shape[2], shares_keys=len(key) < len(query))
    read = AnyMask.read(mask, sizes, all_pairs(sizes, causal), query.device)
    read = replace(read, mod=read.mod and read.mod.with_tensors(all_plain))  # such as sharded document numbers
    layouts = _layout(query, q_form, ring), _layout(key, k_form, ring)
    call = replace(MaskedAttention.of(*layouts, read, score_mod, query), travels=travels)
    if call.score_mod:
        score = call.score_mod.with_tensors(lambda x: ring.use(all_plain(x)) if shares_gradients else all_plain(x))
        call = replace(call, score_mod=score)

    agreed = {"attention's mask, score_mod or tokens": call.outline}
    require_agreement(agreed, ring.transport, ring.device, "All ranks of a ring must make the same calls.")
    q, k, v = _flat(query, q_form, ring), _flat(key, k_form, ring), _flat(value, k_form, ring)
    options = _fitting(ring.options, query.shape[1], key.shape[1])
    out = call(q, k, v, Scoring(scale, dropout=dropout), ring.transport, options)
    return _unflattened(out, query, q_form)


def _group_of(*operands: Tensor) -> ShardGroup:
    return next(x for x in operands if isinstance(x, ShardedTensor)).form.spread.ring


def _has_sharded_sequences(x: Tensor) -> bool:
    """Whether the tokens of x, which is [batch, heads, tokens, dim], are along the axes that attention shards."""
    return isinstance(x, ShardedTensor) and x.form.token_axes in ((0, 2), (2,)) and x.form.spread.pieces == 1


def _is_key_padding(mask: Tensor) -> bool:
    return mask.ndim < 2 or mask.shape[-2] == 1


def _what_travels(query: Tensor, key: Tensor, value: Tensor, ring: ShardGroup) -> Travels:
    if not (isinstance(key, ShardedTensor) or isinstance(value, ShardedTensor)):
        return "nothing"
    if not isinstance(query, ShardedTensor):
        return "outputs"
    # Gathering keys moves the bytes that the ring would, in one message. So it is for keys no larger than a shard.
    if key.shape[2] * ring.transport.size < query.shape[2]:
        return "nothing"
    # Queries are gathered once, and the outputs' all-reduce sends each twice, in fp32.
    merging = query.shape.numel() * (1 + 2 * max(1, 4 // query.dtype.itemsize))
    return "outputs" if merging < key.shape.numel() + value.shape.numel() else "keys"


def _dealt(key: Tensor, value: Tensor, ring: ShardGroup) -> list[Tensor]:
    """Plain keys and values as sharded ones."""
    spread = Spread.even(ring, len(key) * key.shape[2])
    forms = (Form(tuple(x.shape), (0, 2), spread) for x in (key, value))
    return [wrap(form.cut(x), form) for x, form in zip((key, value), forms, strict=True)]


def _fitting(options: Options, heads: int, kv_heads: int) -> Options:
    """A model's attention layers may differ in their heads. Those that `head_parallel` does not fit use the ring."""
    degree = options.head_parallel
    return replace(options, head_parallel=1) if heads % degree or (kv_heads % degree and degree % kv_heads) else options


def _layout(x: Tensor, form: Form | None, ring: ShardGroup) -> Layout:
    if form is None:
        return on_one_rank(len(x) * x.shape[2], ring.transport.rank, ring.transport.size)
    owners = form.spread.owners
    if owners not in _layouts or _layouts[owners].cp != ring.transport.size:
        _layouts[owners] = from_owners(owners, ring.transport.size)
    return _layouts[owners] if 0 in form.token_axes or len(x) == 1 else repeated(_layouts[owners], len(x))


def _flat(x: Tensor, form: Form | None, ring: ShardGroup) -> Tensor:
    """[this rank's tokens of all sequences, heads, dim]. Without a form, that is all tokens."""
    if form is None:
        return ring.use(all_plain(x)).transpose(1, 2).flatten(0, 1)
    is_its_own = isinstance(x, ShardedTensor) and x.form is form
    part = part_of_any(x, form if is_its_own else Form(tuple(x.shape), form.token_axes, form.spread))
    return part if 0 in form.token_axes else part.transpose(0, 1).flatten(0, 1)


def _unflattened(out: Tensor, query: Tensor, form: Form | None) -> Tensor:
    """The opposite, for the output. Like a fused kernel's, its axes lie in memory as the query's do."""
    (batch, heads, tokens, _), dim = query.shape, out.shape[2]
    if form is None:
        out = out.view(batch, tokens, heads, dim).transpose(1, 2)
        if not isinstance(query, ShardedTensor):
            return out
        form = Form(tuple(out.shape), query.form.token_axes, query.form.spread)
        out = form.cut(out)
    elif 0 not in form.token_axes:
        out = out.view(batch, form.spread.count, heads, dim).transpose(0, 1)
    is_token_major = strides_of(query)[1] < strides_of(query)[2]
    strides = (tokens * heads * dim, dim, heads * dim, 1) if is_token_major else None
    return wrap(out, Form((batch, heads, tokens, dim), form.token_axes, form.spread), strides)
