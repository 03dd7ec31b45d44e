"""Folding one block's attention into the running result."""

import torch
from torch import Tensor

from ringspan.engine.rows import Selection


def merge(out: Tensor, lse: Tensor, rows: Selection, block_out: Tensor, block_lse: Tensor) -> None:
    """In place, on `rows` of out [batch, tokens, heads, dim] and lse [batch, tokens, heads]."""
    total = torch.logaddexp(lse[:, rows], block_lse)
    merged = out[:, rows].lerp_(block_out.to(out.dtype), (block_lse - total).exp_()[..., None])
    lse[:, rows] = total
    if isinstance(rows, Tensor):  # indexing made a copy
        out[:, rows] = merged
