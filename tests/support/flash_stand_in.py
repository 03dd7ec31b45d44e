"""CPU bodies for torch's CUDA flash ops, as strict as the real ones, so that their call sites run."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _segments(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, scale, left, right):
    """Check a call, and yield each sequence's query rows, key rows and scores [heads, queries, keys]."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert all(x.stride(-1) == 1 and x.storage_offset() % 8 == x.stride(0) % 8 == 0 for x in (q, k, v))
    assert dropout == 0 and left is not None and right is not None and not (left >= 0 > right)
    for cu, x, longest in (cu_q, q, max_q), (cu_k, k, max_k):
        assert cu.dtype == torch.int32 and cu.is_contiguous() and cu[0] == 0 and cu[-1] == len(x)
        assert cu.diff().min() > 0 and cu.diff().max() <= longest
    right = 0 if causal else right
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]  # aligned bottom-right
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        assert not hidden.all(1).any(), "a query without keys gets an infinite log-sum-exp"
        scores = torch.einsum("ihd,jhd->hij", q[q0:q1].float(), _expanded(k[k0:k1], q)) * scale
        yield slice(q0, q1), slice(k0, k1), scores.masked_fill(hidden, -torch.inf)


def _expanded(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, window_size_right):
    out, lse = q.new_empty(q.shape), torch.empty(q.shape[1], len(q))
    call = q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, scale, window_size_left, window_size_right
    for queries, keys, scores in _segments(*call):
        lse[:, queries] = scores.logsumexp(-1)
        weights = scores.softmax(-1).to(q.dtype).float()
        out[queries] = torch.einsum("hij,jhd->ihd", weights, _expanded(v[keys], q))
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, *, scale, **window):
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    assert grad.shape == out.shape == q.shape and grad.dtype == out.dtype == q.dtype
    assert rng.dtype == torch.uint64 and rng.numel() == 2
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    sides = window["window_size_left"], window["window_size_right"]
    for queries, keys, scores in _segments(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, scale, *sides):
        weights, dout = (scores - lse[:, queries, None]).exp(), grad[queries].float()
        dweights = torch.einsum("ihd,jhd->hij", dout, _expanded(v[keys], q))
        dscores = (weights * (dweights - (dout * out[queries]).sum(-1).T[..., None])).to(q.dtype).float() * scale
        dq[queries] = torch.einsum("hij,jhd->ihd", dscores, _expanded(k[keys], q))
        for total, left, right in (dk, dscores, q[queries].float()), (dv, weights.to(q.dtype).float(), dout):
            total[keys] = torch.einsum("hij,ihd->jhd", left, right).unflatten(1, (k.shape[1], -1)).sum(2)
    return dq, dk, dv


@contextmanager
def flash_on_cpu():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        yield
    finally:
        library._destroy()
