"""CPU bodies for torch's cuDNN and memory-efficient attention ops, as strict as the real ones."""

import torch
from torch.nn.functional import pad


def _scores(q, k, v, bias, dropout, causal, scale):
    assert dropout == 0 and q.dtype == k.dtype == v.dtype and k.shape[:3] == v.shape[:3]
    assert all(x.shape[3] % 8 == 0 and x.transpose(1, 2).is_contiguous() for x in (q, k, v))
    scores = q.float() @ _expanded(k, q).mT * scale
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(3)) == (scores.shape, q.dtype, 1)
        assert all(stride % 8 == 0 for stride in bias.stride()[:3])
        scores += bias
    if causal:  # aligned top-left
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    assert scores.isfinite().any(-1).all(), "a query without keys"
    return scores


def _expanded(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _forward(scores, q, v):
    return (scores.softmax(-1).to(q.dtype).float() @ _expanded(v, q)).to(q.dtype), scores.logsumexp(-1)


def _backward(scores, grad, q, k, v, out, lse, scale):
    assert all(x.dtype == q.dtype and x.transpose(1, 2).is_contiguous() for x in (grad, out))
    assert lse.dtype == torch.float32
    weights, grad = (scores - lse).exp(), grad.float()
    dscores = (weights * (grad @ _expanded(v, q).mT - (grad * out).sum(-1, keepdim=True))).to(q.dtype).float() * scale
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ grad))
    return tuple(x.to(q.dtype) for x in (dscores @ _expanded(k, q), dk, dv))


def _cudnn_scores(q, k, v, bias, dropout, causal, scale):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[3] <= 128 and bias is None
    assert all(x.stride(0) == x[0].numel() for x in (q, k, v)), "each new stride builds a graph"
    assert q.shape[2] % 128 == k.shape[2] % 128 == 0
    return _scores(q, k, v, bias, dropout, causal, scale)


def _cudnn_forward(q, k, v, bias, compute_lse, dropout=0.0, causal=False, *, scale):
    assert compute_lse
    out, lse = _forward(_cudnn_scores(q, k, v, bias, dropout, causal, scale), q, v)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], None, None, None


def _cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and seed.dtype == offset.dtype == torch.int64
    assert lse.storage_offset() % 4 == 0
    assert cu_q is None and cu_k is None and (max_q, max_k) == (q.shape[2], k.shape[2])
    return _backward(_cudnn_scores(q, k, v, bias, dropout, causal, scale), grad, q, k, v, out, lse, scale)


def _efficient_forward(q, k, v, bias, compute_lse, dropout=0.0, causal=False, *, scale):
    assert compute_lse and q.shape[1] == k.shape[1]
    out, lse = _forward(_scores(q, k, v, bias, dropout, causal, scale), q, v)
    return out, pad(lse, (0, -q.shape[2] % 32), value=torch.inf), None, None


def _efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
    assert q.shape[1] == k.shape[1] and wanted == [True, True, True, False]
    assert lse.shape == (*q.shape[:2], q.shape[2] + -q.shape[2] % 32) and lse.is_contiguous()
    scores = _scores(q, k, v, bias, dropout, causal, scale)
    return *_backward(scores, grad, q, k, v, out, lse[:, :, : q.shape[2], None], scale), None


ATEN_OPS = {
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
