"""Work and traffic, read from the plans that the ring would run."""

from dataclasses import dataclass

import torch

from ringspan.options import Options
from ringspan.planner.hardware import Hardware
from ringspan.planner.shape import Shape
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan


@dataclass(frozen=True)
class Work:
    """For each rank, summed over the attention layers."""

    pairs: list[int]  # of a query and a key that it sees
    fetched: list[int]  # rows of K/V that arrive in the forward, and again in the backward
    returned: list[int]  # rows of their gradients that come home

    @property
    def imbalance(self) -> float:
        return max(self.pairs) * len(self.pairs) / sum(self.pairs)


def masks_of(shape: Shape, docs: list[int]) -> list[tuple[Mask, int]]:
    """Each kind of mask, and how many layers have it."""

    def mask(kind: str, size: int) -> Mask:
        if kind == "chunked" and size:
            return Mask.documents([min(size, doc - start) for doc in docs for start in range(0, doc, size)])
        return Mask.documents(docs, window=size or None)

    return [(mask(*kind), layers) for kind, layers in shape.masks.items()]


def count_work(layout: Layout, masks: list[tuple[Mask, int]]) -> Work:
    totals = [[0, 0, 0] for _ in range(layout.cp)]
    for mask, layers in masks:
        for rank, total in enumerate(totals):
            plan = make_plan(layout, mask, rank)
            total[0] += layers * (plan.local.work + sum(step.tiles.work for step in plan.steps))
            total[1] += layers * sum(step.fetch.incoming for step in plan.steps)
            total[2] += layers * sum(step.give_back.incoming for step in plan.steps)
    return Work(*map(list, zip(*totals, strict=True)))


def row_bytes(shape: Shape) -> int:
    return torch.bfloat16.itemsize * shape.kv_heads * (shape.head_dim + shape.value_dim)


def _pair_flops(shape: Shape) -> int:
    return 2 * shape.heads * (shape.head_dim + shape.value_dim)


def hiding_length(shape: Shape, hardware: Hardware, cp: int) -> int:
    """The shortest single document at which each step of a full-attention forward outlasts its transfer."""
    sample = 64 * cp
    steps = make_plan(Layout.zigzag([sample], cp), Mask.documents([sample]), cp // 2).steps
    rows_per_pair = max((step.fetch.incoming / step.tiles.work for step in steps), default=0)
    row_seconds = row_bytes(shape) / hardware.bytes_per_second(cp)
    pair_seconds = _pair_flops(shape) / hardware.flops_per_second
    return round(sample * rows_per_pair * row_seconds / pair_seconds)  # pairs grow as the square of the rows


def step_seconds(shape: Shape, hardware: Hardware, work: Work, length: int, options: Options) -> float:
    """The busiest rank's arithmetic, or its ring transfers where those take longer."""
    cp, forwards = len(work.pairs), 1 if options.keep_attention else 2
    attention = (forwards + 2.5) * max(work.pairs) * _pair_flops(shape) / hardware.flops_per_second
    rows = (forwards + 1) * max(work.fetched) + max(work.returned)
    rest = 8 * shape.active_parameters * length / cp / hardware.flops_per_second  # forward, recompute and backward
    return rest + max(attention, rows * row_bytes(shape) / hardware.bytes_per_second(cp))
