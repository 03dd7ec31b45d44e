"""Queries to which a score_mod gives only huge negative scores, as an additive mask does to a padded query.

Softmax then averages over their keys. But the log-sum-exp of n scores of -1e30 rounds to -1e30, so blocks cannot be
merged by it. Such a forward runs again, with each of those queries' scores *shifted* up to about zero.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ringspan.attention.executor import Executor
from ringspan.kernels.base import lowest_score, no_keys_lse

_HUGE = 4096  # a log-sum-exp of this size has lost 12 bits


def forward_with_shifts(executor: Executor, *operands: Any) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp, and then the shifts [queries, heads] if any rank needs some."""
    out, lse = executor.forward(*operands)
    mods = executor.scoring.mods
    if mods is None or mods.score is None or lse.is_meta:
        return out, lse
    is_huge, lowest = (lse < -_HUGE) & (lse > no_keys_lse(lse.dtype)), lowest_score(lse.dtype)
    if not executor.transport.all_gather(is_huge.any()[None].int(), "to compare attention's scores").any():
        return out, lse
    shifts = lse.masked_fill(lse < lowest / 2, lowest).where(is_huge, 0)[0]
    return *shifted(executor, shifts).forward(*operands), shifts


def shifted(executor: Executor, shifts: Tensor | None) -> Executor:
    if shifts is None or executor.scoring.mods is None:
        return executor
    return replace(executor, scoring=replace(executor.scoring, mods=replace(executor.scoring.mods, shifts=shifts)))
