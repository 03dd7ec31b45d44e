"""Compiled FlexAttention, in dense torch. Like the kernel, and unlike the eager function, it obeys the block lists."""

import torch


def attend(q, k, v, score_mod, blocks, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.to(wide := torch.promote_types(q.dtype, torch.float32)) @ k.to(wide).mT * scale
    indices = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    listed = _listed(blocks)[indices[2] // 128, indices[3] // 128]
    scores = score_mod(scores, *indices).masked_fill(~(listed & blocks.mask_mod(*indices)), -torch.inf)
    is_empty = (scores == -torch.inf).all(3, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return (scores.softmax(3).masked_fill(is_empty, 0) @ v.to(wide)).to(q.dtype), scores.logsumexp(3).masked_fill(
        is_empty[..., 0], -torch.inf
    )


def _listed(blocks):
    counts, indices = blocks.kv_num_blocks[0, 0], blocks.kv_indices[0, 0].long()
    is_used = torch.arange(indices.shape[1], device=indices.device) < counts[:, None]
    return torch.zeros_like(is_used).scatter(1, indices, is_used)
