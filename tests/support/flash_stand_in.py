"""CPU bodies for the FlashAttention kernels, as strict as the real ones, so that their call sites run.

Each library has the keywords of its source that matter here, with the same defaults.
"""

from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch


class _Call(NamedTuple):
    cu_q: torch.Tensor
    cu_k: torch.Tensor
    max_q: int
    max_k: int
    scale: float
    causal: bool
    left: int  # -1: no limit
    right: int
    softcap: float = 0.0


def _segments(q, k, v, call):
    """Check a call, and yield each sequence's queries, keys, scores [heads, queries, keys] and their slope."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert all(
        x.stride(2) == 1 and x.storage_offset() % 8 == x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v)
    )
    assert call.max_q > 1, "the decoding path"
    for cu, x, longest in (call.cu_q, q, call.max_q), (call.cu_k, k, call.max_k):
        assert cu.dtype == torch.int32 and cu.is_contiguous() and cu[0] == 0 and cu[-1] == len(x)
        assert cu.diff().min() > 0 and cu.diff().max() <= longest
    # FlashAttention 2 drops a side that is as long as the keys, even where the queries are longer.
    left, right = (-1 if side >= call.max_k else side for side in (call.left, 0 if call.causal else call.right))
    right = call.max_k if left >= 0 > right else right  # and beside a left side, that is its "no limit"
    for (q0, q1), (k0, k1) in zip(pairwise(call.cu_q.tolist()), pairwise(call.cu_k.tolist()), strict=True):
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]  # aligned bottom-right
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        assert not hidden.all(1).any(), "a query without keys gets an infinite log-sum-exp"
        scores, slope = torch.einsum("ihd,jhd->hij", q[q0:q1].float(), _expanded(k[k0:k1], q)) * call.scale, call.scale
        if call.softcap > 0:
            capped = torch.tanh(scores / call.softcap)
            scores, slope = call.softcap * capped, slope * (1 - capped**2)
        yield slice(q0, q1), slice(k0, k1), scores.masked_fill(hidden, -torch.inf), slope


def _expanded(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _forward(q, k, v, call):
    out, lse = q.new_empty(q.shape), torch.empty(q.shape[1], len(q))
    for queries, keys, scores, _ in _segments(q, k, v, call):
        lse[:, queries] = scores.logsumexp(-1)
        weights = scores.softmax(-1).to(q.dtype).float()
        out[queries] = torch.einsum("hij,jhd->ihd", weights, _expanded(v[keys], q))
    return out, lse


def _backward(grad, q, k, v, out, lse, dq, dk, dv, call):
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    for x, like in (grad, q), (out, q), (dq, q), (dk, k), (dv, v):
        assert (x.shape, x.dtype, x.stride(2)) == (like.shape, like.dtype, 1)
    for queries, keys, scores, slope in _segments(q, k, v, call):
        weights, dout = (scores - lse[:, queries, None]).exp(), grad[queries].float()
        dweights = torch.einsum("ihd,jhd->hij", dout, _expanded(v[keys], q))
        dscores = (weights * (dweights - (dout * out[queries]).sum(-1).T[..., None])).to(q.dtype).float() * slope
        dq[queries] = torch.einsum("hij,jhd->ihd", dscores, _expanded(k[keys], q))
        for total, left, right in (dk, dscores, q[queries].float()), (dv, weights.to(q.dtype).float(), dout):
            total[keys] = torch.einsum("hij,ihd->jhd", left, right).unflatten(1, (k.shape[1], -1)).sum(2)


def _aten_call(cu_q, cu_k, max_q, max_k, dropout, causal, *, scale, window_size_left, window_size_right):
    assert dropout == 0 and not (window_size_left >= 0 > window_size_right)
    return _Call(cu_q, cu_k, max_q, max_k, scale, causal, window_size_left, window_size_right)


def _aten_forward(q, k, v, *arguments, **keywords):
    *arguments, _debug = arguments
    out, lse = _forward(q, k, v, _aten_call(*arguments, **keywords))
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def _aten_backward(grad, q, k, v, out, lse, *arguments, **keywords):
    *arguments, rng, _unused = arguments
    assert rng.dtype == torch.uint64 and rng.numel() == 2
    grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
    _backward(grad, q, k, v, out, lse, *grads, _aten_call(*arguments, **keywords))
    return grads


def _package_call(causal, *, softmax_scale, window_size_left, window_size_right, softcap, **lengths):
    cu_and_max = [lengths.pop(f"{name}_{side}") for name in ("cu_seqlens", "max_seqlen") for side in "qk"]
    assert not lengths, "unknown keywords"
    return _Call(*cu_and_max, softmax_scale, causal, window_size_left, window_size_right, softcap)


def _flash2_forward(q, k, v, *, dropout_p, causal, **shared):
    assert dropout_p == 0
    return *_forward(q, k, v, _package_call(causal, **shared)), None, None


def _flash2_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *, dropout_p, alibi_slopes, deterministic, **shared):
    assert dropout_p == 0 and alibi_slopes is None
    _backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, _package_call(shared.pop("causal"), **shared))


def _check_margin(sm_margin):
    assert type(sm_margin) is int and 0 <= sm_margin < 78, "it must leave the smallest Hopper an SM"


def _flash3_forward(q, k, v, *, is_causal=False, num_splits=0, sm_margin=0, **shared):
    _check_margin(sm_margin)
    assert num_splits == 1, "0 may split the keys, as for decoding"
    return *_forward(q, k, v, _package_call(is_causal, **shared)), None, None


def _flash3_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, *, is_causal=False, deterministic=False, sm_margin=0, **shared
):
    _check_margin(sm_margin)
    _backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, _package_call(is_causal, **shared))


def _flash4_call(causal=False, **shared):
    for side in "window_size_left", "window_size_right":
        assert shared[side] is None or shared[side] >= 0, "no limit is None"
        shared[side] = -1 if shared[side] is None else shared[side]
    return _package_call(causal, **shared)


def _flash4_forward(q, k, v, *, return_lse=False, **shared):
    out, lse = _forward(q, k, v, _flash4_call(**shared))
    return out, lse if return_lse else None, None, None, None


def _flash4_backward(q, k, v, out, dout, lse, *, dq, dk, dv, deterministic=False, **shared):
    _backward(dout, q, k, v, out, lse, dq, dk, dv, _flash4_call(**shared))


ATEN_OPS = {"_flash_attention_forward": _aten_forward, "_flash_attention_backward": _aten_backward}

_FLASH3_OPS = SimpleNamespace(flash_attn_3=SimpleNamespace(fwd=_flash3_forward, bwd=_flash3_backward))
MODULES = {
    "flash_attn.flash_attn_interface": SimpleNamespace(
        _flash_attn_varlen_forward=_flash2_forward, _flash_attn_varlen_backward=_flash2_backward
    ),
    "flash_attn_interface": SimpleNamespace(torch=SimpleNamespace(ops=_FLASH3_OPS)),
    "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=_flash4_forward, _flash_attn_bwd=_flash4_backward),
}
