"""Folding the result of one kernel call into the running result.

A call's share of the whole softmax is exp(call_lse - lse), so calls fold in exactly, in any order:

    lse <- logaddexp(lse, call_lse)
    out <- out + (call_out - out) x exp(call_lse - lse)
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

from ringspan.kernels.self_check import passes, require_close
from ringspan.schedule.ranges import Selection

Merge = Callable[[Tensor, Tensor, Selection, Tensor, Tensor], None]


def merge(out: Tensor, lse: Tensor, queries: Selection, call_out: Tensor, call_lse: Tensor) -> None:
    """In place, on `queries` of out [batch, tokens, heads, dim] and lse [batch, tokens, heads]."""
    fusible = out.is_cuda and out.dtype == torch.float32
    chosen = gpu_merge(out.device, call_out.dtype, out.shape[-1]) if fusible else plain_merge
    chosen(out, lse, queries, call_out, call_lse)


def plain_merge(out: Tensor, lse: Tensor, queries: Selection, call_out: Tensor, call_lse: Tensor) -> None:
    total = torch.logaddexp(lse[:, queries], call_lse)
    merged = out[:, queries].lerp_(call_out.to(out.dtype), (call_lse - total).exp_()[..., None])
    lse[:, queries] = total
    if isinstance(queries, Tensor):  # indexing made a copy
        out[:, queries] = merged


@cache
def gpu_merge(device: torch.device, dtype: torch.dtype, dim: int) -> Merge:
    """The fused merge, if Triton is there and gets it right for results of this dtype and dim."""
    works = passes(f"the fused merge for {dtype} ({dim=})", device, partial(_compare, device, dtype, dim))
    return _fused() if works else plain_merge


def _fused() -> Merge:
    return import_module("ringspan.kernels.fused_merge").fused_merge


def _compare(device: torch.device, dtype: torch.dtype, dim: int) -> None:
    """Raise unless three overlapping fused merges, by slice and by index, equal plain ones in float64."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    out = torch.zeros(2, 40, 3, dim, dtype=torch.float32, device=device)
    lse = out.new_full(out.shape[:3], -torch.inf)
    exact_out, exact_lse = out.double(), lse.double()
    for queries in slice(0, 20), torch.arange(0, 40, 2, device=device), slice(20, 40):
        call_out, call_lse = random(2, 20, 3, dim).to(device, dtype), random(2, 3, 20).to(device).mT
        _fused()(out, lse, queries, call_out, call_lse)
        plain_merge(exact_out, exact_lse, queries, call_out, call_lse.double())
    require_close([out, lse], {"the output": exact_out, "the log-sum-exp": exact_lse}, tolerance=1e-5)
