"""Attention to listed keys as Triton programs. Import it on a GPU only.

A program has one query, and some of the query heads of one K/V head. Those heads are the rows of its matrix products,
because they alone share a list. It reads each listed key once, straight from K and V, which are contiguous.

With `keys_begin_with_values`, the first V_IN_Q numbers of a query meet the value, and the rest meet k.
"""

import triton
import triton.language as tl

from ringspan.kernels import sparse

_NO_WEIGHT = tl.constexpr(sparse.NO_WEIGHT)


@triton.jit
def _block(
    rows: tl.tensor,
    is_row: tl.tensor,
    width: tl.constexpr,
    first: tl.constexpr,
    count: tl.constexpr,
    padded: tl.constexpr,
) -> tl.tuple:
    """The offsets of `count` numbers, from the `first` on, in some rows of this `width`; and which of them exist."""
    columns = tl.arange(0, padded)[None, :]
    return rows[:, None] * width + first + columns, is_row[:, None] & (columns < count)


@triton.jit
def _load(
    x: tl.tensor, rows: tl.tensor, is_row: tl.tensor,
    width: tl.constexpr, first: tl.constexpr, count: tl.constexpr, padded: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, exists = _block(rows, is_row, width, first, count, padded)
    return tl.load(x + offsets, exists, other=0.0)


@triton.jit
def _own_heads(GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEADS_AT_ONCE: tl.constexpr) -> tl.tuple:
    """The rows of this program's heads in a tensor [queries x heads, ...], and which of them exist."""
    in_group = tl.program_id(2) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)
    return (tl.program_id(0).to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + in_group, in_group < GROUP


@triton.jit
def _next_keys(
    selected: tl.tensor, width: tl.tensor, start: tl.tensor, length: tl.tensor,
    KV_HEADS: tl.constexpr, KEYS_AT_ONCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rows of the next selected keys in a tensor [keys x K/V heads, ...], and which of them exist."""
    places = start + tl.arange(0, KEYS_AT_ONCE)
    keys = tl.load(selected + tl.program_id(0).to(tl.int64) * width + places, places < length, other=0)
    return keys.to(tl.int64) * KV_HEADS + tl.program_id(1), places < length


@triton.jit(do_not_specialize=["width"])
def forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, selected: tl.tensor, lengths: tl.tensor,
    out: tl.tensor, lse: tl.tensor, width: tl.int32, scale: tl.float32,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, V_IN_Q: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr, KEYS_AT_ONCE: tl.constexpr, K_PADDED: tl.constexpr, V_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    heads, is_head = _own_heads(GROUP, KV_HEADS, HEADS_AT_ONCE)
    q_for_k = _load(q, heads, is_head, V_IN_Q + K_DIM, V_IN_Q, K_DIM, K_PADDED)
    if V_IN_Q:
        q_for_v = _load(q, heads, is_head, V_IN_Q + K_DIM, 0, V_DIM, V_PADDED)

    # The online softmax: sums are kept relative to the largest score so far.
    largest = tl.full([HEADS_AT_ONCE], _NO_WEIGHT, tl.float32)
    weight_sum = tl.full([HEADS_AT_ONCE], 0, tl.float32)
    value_sum = tl.full([HEADS_AT_ONCE, V_PADDED], 0, tl.float32)
    start, length = 0, tl.load(lengths + tl.program_id(0))
    while start < length:
        keys, is_key = _next_keys(selected, width, start, length, KV_HEADS, KEYS_AT_ONCE)
        values = _load(v, keys, is_key, V_DIM, 0, V_DIM, V_PADDED)
        products = tl.dot(q_for_k, tl.trans(_load(k, keys, is_key, K_DIM, 0, K_DIM, K_PADDED)))
        if V_IN_Q:
            products += tl.dot(q_for_v, tl.trans(values))
        scores = tl.where(is_key[None, :], products * scale, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        weight_sum = weight_sum * shrink + tl.sum(weights, 1)
        value_sum = value_sum * shrink[:, None] + tl.dot(weights.to(values.dtype), values)
        largest = new_largest
        start += KEYS_AT_ONCE

    weight_sum = tl.maximum(weight_sum, 1.0)  # it is less only for an empty list
    offsets, exists = _block(heads, is_head, V_DIM, 0, V_DIM, V_PADDED)
    tl.store(out + offsets, value_sum / weight_sum[:, None], exists)
    tl.store(lse + heads, largest + tl.log(weight_sum), is_head)


@triton.jit(do_not_specialize=["width"])
def backward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, selected: tl.tensor, lengths: tl.tensor,
    grad: tl.tensor, out: tl.tensor, lse: tl.tensor, dq: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    width: tl.int32, scale: tl.float32,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, V_IN_Q: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr, KEYS_AT_ONCE: tl.constexpr, K_PADDED: tl.constexpr, V_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    heads, is_head = _own_heads(GROUP, KV_HEADS, HEADS_AT_ONCE)
    q_for_k = _load(q, heads, is_head, V_IN_Q + K_DIM, V_IN_Q, K_DIM, K_PADDED)
    dq_for_k = tl.full([HEADS_AT_ONCE, K_PADDED], 0, tl.float32)
    if V_IN_Q:
        q_for_v = _load(q, heads, is_head, V_IN_Q + K_DIM, 0, V_DIM, V_PADDED)
        dq_for_v = tl.full([HEADS_AT_ONCE, V_PADDED], 0, tl.float32)
    own_grad = _load(grad, heads, is_head, V_DIM, 0, V_DIM, V_PADDED)
    own_out = _load(out, heads, is_head, V_DIM, 0, V_DIM, V_PADDED)
    mean_dweight = tl.sum(own_grad.to(tl.float32) * own_out.to(tl.float32), 1)
    own_lse = tl.load(lse + heads, is_head, other=0.0)

    start, length = 0, tl.load(lengths + tl.program_id(0))
    while start < length:
        keys, is_key = _next_keys(selected, width, start, length, KV_HEADS, KEYS_AT_ONCE)
        own_k = _load(k, keys, is_key, K_DIM, 0, K_DIM, K_PADDED)
        values = _load(v, keys, is_key, V_DIM, 0, V_DIM, V_PADDED)
        products = tl.dot(q_for_k, tl.trans(own_k))
        if V_IN_Q:
            products += tl.dot(q_for_v, tl.trans(values))
        weights = tl.exp(tl.where(is_key[None, :], products * scale, float("-inf")) - own_lse[:, None])
        dproducts = (weights * (tl.dot(own_grad, tl.trans(values)) - mean_dweight[:, None]) * scale).to(values.dtype)

        dq_for_k += tl.dot(dproducts, own_k)
        own_dv = tl.dot(tl.trans(weights.to(values.dtype)), own_grad)
        if V_IN_Q:
            dq_for_v += tl.dot(dproducts, values)
            own_dv += tl.dot(tl.trans(dproducts), q_for_v)
        k_offsets, k_exists = _block(keys, is_key, K_DIM, 0, K_DIM, K_PADDED)
        tl.atomic_add(dk + k_offsets, tl.dot(tl.trans(dproducts), q_for_k), k_exists, sem="relaxed")
        v_offsets, v_exists = _block(keys, is_key, V_DIM, 0, V_DIM, V_PADDED)
        tl.atomic_add(dv + v_offsets, own_dv, v_exists, sem="relaxed")
        start += KEYS_AT_ONCE

    offsets, exists = _block(heads, is_head, V_IN_Q + K_DIM, V_IN_Q, K_DIM, K_PADDED)
    tl.store(dq + offsets, dq_for_k, exists)
    if V_IN_Q:
        first_offsets, first_exists = _block(heads, is_head, V_IN_Q + K_DIM, 0, V_DIM, V_PADDED)
        tl.store(dq + first_offsets, dq_for_v, first_exists)
