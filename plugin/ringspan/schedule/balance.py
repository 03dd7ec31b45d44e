"""Placing tokens by a mask's real area, so that ranks have equal tokens and equal work.

Few, long runs make large tiles and send few keys. So the first of these layouts that comes out even is taken:

    contiguous     0 0 0 0 1 1 1 1      for a window, or no mask
    zigzag         0 0 1 1 1 1 0 0      for a causal mask
    dealt          0 1 1 0 1 0 0 1      for any other: 2, 4, 8 ... chunks for each rank, dealt by their work
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask

_TOLERATED_IMBALANCE = 0.02  # the busiest rank over the mean
_CHUNKS_PER_RANK = 2, 4, 8, 16, 32, 64


def balanced(doc_lengths: Sequence[int], cp: int, mask: Mask) -> Layout:
    """`mask` may cover several sequences, end to end, that all get this layout."""
    queries = torch.arange(int(mask.queries[-1]) + 1, device="cpu")
    work = torch.zeros_like(queries)
    for part in mask, *mask.others, *mask.irregular:
        start, stop = part.at(queries)
        work += stop - start
    work_before = pad(work.view(-1, sum(doc_lengths)).sum(0).cumsum(0), (1, 0))

    tried = []
    for layout in _candidates(doc_lengths, cp, work_before):
        by_run = work_before[layout.starts + layout.sizes] - work_before[layout.starts]
        busiest = int(by_run.new_zeros(cp).index_add_(0, layout.owners, by_run).max())
        if busiest * cp <= (1 + _TOLERATED_IMBALANCE) * int(work_before[-1]):
            return layout
        tried.append((busiest, layout))
    return min(tried, key=lambda each: each[0])[1]


def _candidates(doc_lengths: Sequence[int], cp: int, work_before: Tensor) -> Iterator[Layout]:
    yield Layout.contiguous(doc_lengths, cp)
    yield Layout.zigzag(doc_lengths, cp)
    for chunks in _CHUNKS_PER_RANK:
        edges = torch.arange(chunks * cp + 1, device="cpu") * sum(doc_lengths) // (chunks * cp)
        work, heaviest_first = work_before[edges].diff().sort(descending=True, stable=True)
        owners, loads = torch.empty_like(work), work.new_zeros(cp)
        for hand, hand_work in zip(heaviest_first.split(cp), work.split(cp), strict=True):
            least_busy_first = loads.argsort(stable=True)  # each rank gets one chunk of each hand
            owners[hand] = least_busy_first
            loads[least_busy_first] += hand_work
        yield Layout._from_runs(tuple(doc_lengths), cp, edges.diff(), owners)
