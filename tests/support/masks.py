"""Masks of every kind, and dense float64 attention under them. Tensors are [batch, heads, tokens, dim]."""

import torch

from ringspan import ring_attention
from ringspan.comm.in_process import play_ring
from ringspan.schedule import any_mask, blocks


def prefix_lm(n):
    return lambda b, h, q, kv: (kv < n // 4 + 1) | (q >= kv)


def window_with_sinks(n):
    return lambda b, h, q, kv: (q >= kv) & ((q - kv < n // 8) | (kv < 4))


def block_diffusion(n, size=4):
    """The noisy half sees its own block, and the clean half's earlier blocks. The clean half is block-causal."""

    def mask_mod(b, h, q, kv):
        q_clean, kv_clean = q >= n // 2, kv >= n // 2
        q_block, kv_block = (torch.where(i >= n // 2, i - n // 2, i) // size for i in (q, kv))
        return ((q_block == kv_block) & (q_clean == kv_clean)) | ((q_block > kv_block) & kv_clean)

    return mask_mod


def block_causal_video(n):
    return lambda b, h, q, kv: q // (n // 7) >= kv // (n // 7)


def draft_tree(n):
    """A causal prompt, and then a binary tree in which a node sees its ancestors."""
    nodes = min(n // 4, 256)
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[(node - 1) // 2]
    prompt = n - nodes
    return lambda b, h, q, kv: (q >= kv) & ((kv < prompt) | sees[(q - prompt).clamp(min=0), (kv - prompt).clamp(min=0)])


def packed_documents(n):
    starts = torch.rand(2, n, generator=torch.Generator().manual_seed(0)) < 5 / n
    doc = starts.cumsum(1)
    return lambda b, h, q, kv: (doc[b][q] == doc[b][kv]) & (q >= kv)


def window_for_each_head(n):
    return lambda b, h, q, kv: (q - kv).abs() < (h + 1) * (n // 12)


def scattered(n):
    """Interval arithmetic cannot bound it, and some queries see nothing."""
    return lambda b, h, q, kv: ((q * 7 ^ kv * 13) % 5 == 0) & (q % 11 != 3)


MASKS = {
    make.__name__: make
    for make in (
        prefix_lm,
        window_with_sinks,
        block_diffusion,
        block_causal_video,
        draft_tree,
        packed_documents,
        window_for_each_head,
        scattered,
    )
}


def use_blocks_of(tokens, monkeypatch):
    """So that a short sequence has regions of every kind."""
    for module in any_mask, blocks:
        monkeypatch.setattr(module, "BLOCK", tokens)


def as_tensor(mask_mod, batch, heads, queries, keys):
    """[batch, heads, queries, keys]. b and h are scalars, as in FlexAttention."""
    q, kv = torch.arange(queries)[:, None], torch.arange(keys)
    by_head = [mask_mod(b, h, q, kv).expand(queries, keys) for b in torch.arange(batch) for h in torch.arange(heads)]
    return torch.stack(by_head).unflatten(0, (batch, heads))


def dense_attention(q, k, v, mask=None, causal=False, score_mod=None, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if score_mod:
        scores = score_mod(scores, *torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij"))
    if callable(mask):
        mask = as_tensor(mask, *scores.shape)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    sees_nothing = (scores == -torch.inf).all(3, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(3).masked_fill(sees_nothing, 0) @ v


def masked_ring(inputs, table, layout, bias=None, **arguments):
    """The output, then the gradients of q, k, v and the table from which `bias` makes a score_mod."""

    def play(transport):
        *leaves, grad = (layout.shard(x, transport.rank, dim=2) for x in inputs)
        leaves = [x.detach().clone().requires_grad_() for x in (*leaves, table)]
        out = ring_attention(*leaves[:3], layout, transport, score_mod=bias and bias(leaves[3]), **arguments)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]

    *by_token, table_grads = zip(*play_ring(layout.cp, play), strict=True)
    order = torch.cat([layout.indices(rank) for rank in range(layout.cp)]).argsort()
    return [*(torch.cat(parts, dim=2)[:, :, order] for parts in by_token), sum(table_grads)]
