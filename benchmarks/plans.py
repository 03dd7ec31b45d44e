"""What the plans say, without running them: balance and traffic on packed rows, and the cost of planning."""

import random
import statistics
import time
from dataclasses import replace

import torch

from benchmarks.report import Result
from ringspan import Layout
from ringspan.kernels.flash import FlashKernel
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan


def packed_row(tokens: int, seed: int) -> list[int]:
    """Log-normal document lengths, with median 600 and sigma 1."""
    rng, docs = random.Random(seed), []
    while tokens:
        docs.append(min(tokens, 1 + int(600 * rng.lognormvariate(0, 1))))
        tokens -= docs[-1]
    return docs


def balance(quick: bool) -> list[Result]:
    rows = [packed_row(131072, seed) for seed in range(1 if quick else 10)]
    layouts = {
        "ringspan": [Layout.zigzag(docs, 8) for docs in rows],
        "one zigzag per document": [Layout.zigzag(docs, 8, split_all=True) for docs in rows],
        "one zigzag per row": [replace(Layout.zigzag([sum(docs)], 8), doc_lengths=tuple(docs)) for docs in rows],
    }
    imbalance, traffic = {}, {}
    for name, each_row in layouts.items():
        imbalance[name], traffic[name] = map(max, zip(*map(_imbalance_and_traffic, each_row), strict=True))
    setting = f"packed 128K rows, cp 8, worst of {len(rows)}"
    return [
        Result(f"Work of each ring step's busiest rank, summed, over the mean: {setting}", imbalance),
        Result(f"Keys sent, as a share of a full ring's: {setting}", traffic),
    ]


def _imbalance_and_traffic(layout: Layout) -> tuple[float, float]:
    mask = Mask.documents(layout.doc_lengths)
    plans = [make_plan(layout, mask, rank) for rank in range(layout.cp)]
    work = torch.tensor([[tiles.work for tiles in plan.all_tiles] for plan in plans]).double()
    sent = sum(step.fetch.incoming for plan in plans for step in plan.steps)
    return float(work.amax(0).sum() / work.mean(0).sum()), sent / ((layout.cp - 1) * sum(layout.doc_lengths))


def planning(quick: bool) -> list[Result]:
    rng, tokens = random.Random(0), 2**20
    weights = [rng.lognormvariate(0, 1) for _ in range(2000)]
    scale = (tokens - len(weights)) / sum(weights)
    docs = [1 + int(weight * scale) for weight in weights]
    docs[-1] += tokens - sum(docs)
    ranks = [0] if quick else [0, 21, 42, 63]
    slowest = max(statistics.median(_seconds_to_plan(docs, rank) for _ in range(5)) for rank in ranks)
    measure = "CPU milliseconds for a rank's layout, mask, plan and kernel calls: 1M tokens, 2,000 documents, cp 64"
    return [Result(measure, {"ringspan": 1000 * slowest})]


def _seconds_to_plan(docs: list[int], rank: int) -> float:
    start, device = time.process_time(), torch.device("cpu")
    plan = make_plan(Layout.zigzag(docs, 64), Mask.documents(docs), rank)
    FlashKernel().calls(plan.local, 1, device)
    for step in plan.steps:  # what the first layer would work out
        FlashKernel().calls(step.tiles, 1, device)
        if step.fetch.own_keys is not None:
            step.fetch.own_keys.on(device)
    return time.process_time() - start
