"""What dynamic context parallelism does to an 8B model's steps, computed from the real layouts: balance and traffic.

python -m benchmarks.dynamic [--quick]
"""

import importlib.util
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from math import ceil
from pathlib import Path
from random import Random
from statistics import mean, median
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from benchmarks.plans import Length, keys_sent, replay, timetables
from ringspan import Layout
from ringspan.costs.flops import BACKWARD_COST, flops_per_pair
from ringspan.schedule.layout import zigzag_over
from ringspan.schedule.placement import SubRing
from ringspan.schedule.pooling import imbalance, is_balanced, place_pooled, pools_of

Step = list[list[int]]  # the lengths that each rank brings

MACHINE, LONGEST = 8, 2**17
TOLERATED = 1.05  # the busiest rank over the mean
NOT_INSTALLED = "needs megatron-core"
# Llama 3 8B, forward and backward. The backward sends K and V again, and their gradients return.
LAYERS, WIDTH, MLP, HEADS, KV_HEADS, DIM, VOCABULARY = 32, 4096, 14336, 32, 8, 128, 128256
WEIGHTS = LAYERS * WIDTH * (2 * (HEADS + KV_HEADS) * DIM + 3 * MLP) + WIDTH * VOCABULARY
PER_TOKEN = (1 + BACKWARD_COST) * 2 * WEIGHTS
PER_PAIR = (1 + BACKWARD_COST) * LAYERS * flops_per_pair(HEADS, DIM, DIM)
BYTES_PER_KEY = 3 * LAYERS * 2 * KV_HEADS * DIM * torch.bfloat16.itemsize
BYTES_PER_POOLED_TOKEN = 3 * torch.int64.itemsize  # its ID, position and target go to every other rank

TYPICAL = "Log-normal, median 2,000, sigma 1.3"
LENGTHS: dict[str, Length] = {  # the placement was tuned to the first only
    TYPICAL: lambda rng: 2000 * rng.lognormvariate(0, 1.3),
    "Log-normal, median 600, sigma 1": lambda rng: 600 * rng.lognormvariate(0, 1),
    "Log-normal, median 1,000, sigma 2": lambda rng: 1000 * rng.lognormvariate(0, 2),
    "Pareto from 500, alpha 1.1": lambda rng: 500 * rng.paretovariate(1.1),
    "Exponential, mean 8,000": lambda rng: rng.expovariate(1 / 8000),
    "95% up to 2K, 5% from 32K to 64K": lambda rng: rng.uniform(
        *((2**15, 2**16) if rng.random() < 0.05 else (0, 2048))
    ),
    "Uniform up to 16K": lambda rng: rng.uniform(0, 2**14),
    "Uniform from 900 to 1,100": lambda rng: rng.uniform(900, 1100),
}


def draw(name: str, ranks: int, sequences: range, steps: int) -> list[Step]:
    """In a step all ranks have the same batch size. The steps take turns through `sequences`."""
    rng, sizes = Random(f"{name} {ranks}"), [sequences[step % len(sequences)] for step in range(steps)]
    return [[[min(LONGEST, 1 + int(LENGTHS[name](rng))) for _ in range(n)] for _ in range(ranks)] for n in sizes]


def flops(length: int) -> int:
    return PER_TOKEN * length + PER_PAIR * length * (length + 1) // 2


def unpooled(step: Step) -> list[int]:
    return [sum(map(flops, batch)) for batch in step]


def lay_out(step: Step) -> Layout:
    """As one pool does it."""
    lengths, homes = [*chain(*step)], [rank for rank, batch in enumerate(step) for _ in batch]
    if is_balanced([*map(sum, step)], unpooled(step)):
        return zigzag_over(lengths, [SubRing(home, 1) for home in homes], len(step))
    return zigzag_over(lengths, place_pooled(lengths, [*map(flops, lengths)], homes, len(step), MACHINE), len(step))


def pools(step: Step) -> list[Step]:
    return [[step[rank] for rank in pool] for pool in pools_of(range(len(step)), MACHINE)]


def flops_by_rank(layout: Layout) -> list[int]:
    """Counted token by token: one at position p attends to p + 1 keys."""
    keys = torch.cat([torch.arange(1, length + 1) for length in layout.doc_lengths])
    pairs = keys.new_zeros(layout.cp).index_add_(0, layout.owners.repeat_interleave(layout.sizes), keys)
    return [PER_TOKEN * tokens + PER_PAIR * n for tokens, n in zip(layout.counts, pairs.tolist(), strict=True)]


def flops_with_waits(layout: Layout, layers: int = 4) -> float:
    """The critical path if ranks also wait for each other's K/V, from a replay of a few layers' real timetables."""
    ring, clock = timetables(layout), [0.0] * layout.cp
    for _ in range(layers):
        clock = replay(ring, [now + n * PER_TOKEN / PER_PAIR for now, n in zip(clock, layout.counts, strict=True)])
    return max(clock) * PER_PAIR / layers


def ring_bytes(layout: Layout) -> int:
    return BYTES_PER_KEY * keys_sent(timetables(layout))


@cache
def megatron_scheduler() -> Any:
    """Its class, if megatron-core is installed. Only that file is run, because the package needs a GPU's libraries."""
    package = importlib.util.find_spec("megatron")
    for folder in (package and package.submodule_search_locations) or ():
        if (path := Path(folder, "core/pipeline_parallel/hybrid_cp_schedule.py")).exists():
            module: Any = ModuleType(path.stem)
            spec: Any = importlib.util.spec_from_file_location(path.stem, path)
            unused = {name: MagicMock() for name in ("megatron.core", "megatron.core.rerun_state_machine")}
            with patch.dict(sys.modules, unused):
                spec.loader.exec_module(module)
            return module.BalancedCPScheduler
    return None


def megatron_step(step: Step, most_tokens: int) -> tuple[float, int]:
    """The critical path, and `copies`. A barrier ends each group, and a sequence's ranks get exactly equal parts."""
    lengths, path, sizes = [*chain(*step)], 0.0, Counter[int]()
    scheduler = megatron_scheduler()(most_tokens, SimpleNamespace(size=lambda: len(step)))
    _, groups = scheduler.get_groups_and_subsamples(list(enumerate(lengths)), None)
    for group in groups:
        sizes.update(chain(*group))
        path += max(sum(flops(lengths[number]) / sizes[number] for number in numbers) for numbers in group)
    if len(sizes) != len(lengths):
        raise ArithmeticError("Megatron Core's scheduler has dropped a sequence.")
    return path, copies(lengths, [sizes[number] for number in range(len(lengths))])


def best_of_megatron(steps: list[Step]) -> tuple[float, int]:
    """Summed, with the best `max_seq_len_per_rank` in hindsight, from the least at which the longest sequence fits."""
    least = -(-max(chain(*chain(*steps))) // len(steps[0]))
    tried = ([megatron_step(step, round(least * 2 ** (quarter / 4))) for step in steps] for quarter in range(13))
    return min((sum(path for path, _ in each), sum(sent for _, sent in each)) for each in tried)


def copies(lengths: list[int], sizes: list[int]) -> int:
    """A ring's bytes are in proportion to this, if each sequence is cut over that many ranks."""
    return sum(length * (size - 1) for length, size in zip(lengths, sizes, strict=True))


def fewest_copies(step: Step) -> int:
    """A bound for any placement that cuts sequences evenly: no part may be more than a rank's work."""
    lengths, most = [*chain(*step)], TOLERATED * mean(unpooled(step))
    return copies(lengths, [ceil(flops(length) / most) for length in lengths])


def all_copies(steps: list[Step]) -> int:
    return sum((len(step) - 1) * sum(chain(*step)) for step in steps)


def balance_row(name: str, count: int) -> Iterator[str]:
    for ranks, steps in (8, count), (64, count // 4):
        drawn = draw(name, ranks, range(1, 5), steps)
        layouts = [*map(lay_out, drawn)]
        yield f"{mean(imbalance(unpooled(step)) for step in drawn):.2f}"
        ratios = [imbalance(flops_by_rank(layout)) for layout in layouts]
        yield f"{mean(ratios):.3f} ({max(ratios):.3f})"


def path_row(name: str, count: int) -> Iterator[str]:
    steps = draw(name, 8, range(1, 5), count)
    ours = sum(max(flops_by_rank(lay_out(step))) for step in steps)
    yield f"{sum(max(unpooled(step)) for step in steps) / ours:.2f}"
    yield f"{best_of_megatron(steps)[0] / ours:.2f}" if megatron_scheduler() else NOT_INSTALLED


def bytes_row(name: str, count: int) -> Iterator[str]:
    steps = draw(name, 8, range(2, 5), count)
    layouts = [*map(lay_out, steps)]
    sent = sum(map(ring_bytes, layouts)) + BYTES_PER_POOLED_TOKEN * all_copies(steps)
    yield f"{sent / sum(ring_bytes(Layout.zigzag(each.doc_lengths, 8, split_all=True)) for each in layouts):.2f}"
    yield f"{sum(map(fewest_copies, steps)) / all_copies(steps):.2f}"
    yield f"{best_of_megatron(steps)[1] / all_copies(steps):.2f}" if megatron_scheduler() else NOT_INSTALLED


def planning_row(ranks: str, count: int) -> Iterator[str]:
    """A rank plans only its own pool."""
    steps, seconds, layouts = draw(TYPICAL, int(ranks), range(1, 5), count // 4), [], []
    for step in steps:
        pool = pools(step)[0]
        start = time.process_time()
        layouts.append(lay_out(pool))
        seconds.append(time.process_time() - start)
    yield f"{1000 * median(seconds):.1f} ({1000 * max(seconds):.1f})"
    replayed = layouts[: max(1, 2 * count // layouts[0].cp)]
    yield f"{sum(map(flops_with_waits, replayed)) / sum(mean(flops_by_rank(each)) for each in replayed):.2f}"
    loads = ([load for pool in pools(step) for load in flops_by_rank(lay_out(pool))] for step in steps)
    yield f"{mean(map(imbalance, loads)):.2f}"


def print_table(
    header: list[str], targets: list[str], names: Any, row: Callable[..., Iterator[str]], count: int
) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|\n| Target | {' | '.join(targets)} |")
    for name in names:
        print(f"| {name} | {' | '.join(row(name, count))} |", flush=True)


def main(quick: bool) -> None:
    count = 8 if quick else 200
    print(f"An 8B model; {count} steps at 8 ranks and {count // 4} at more. In brackets is the worst step.")
    print("\nThe busiest rank's FLOPs over the mean, at 1 to 4 sequences a rank:")
    header = ["Lengths", "8 ranks, plain", "8 ranks, dynamic", "64 ranks, plain", "64 ranks, dynamic"]
    print_table(header, ["", f"{TOLERATED}"] * 2, LENGTHS, balance_row, count)
    print("\nThe critical path at 8 ranks, summed over those steps, over the dynamic one:")
    header = ["Lengths", "Plain data parallelism", "Megatron Core"]
    print_table(header, ["3 in the first row", "1"], LENGTHS, path_row, count)
    print("\nBytes at 8 ranks and 2 to 4 sequences a rank, over those of a ring that cuts every sequence:")
    print_table(["Lengths", "Dynamic", "Lower bound", "Megatron Core"], ["0.25", "", ""], LENGTHS, bytes_row, count)
    print(f"\n{TYPICAL}. Planning is the placement and the layout, on one core:")
    header = ["Ranks", "Planning, ms", "A pool's critical path with waits / mean", "Busiest rank of all pools / mean"]
    print_table(header, ["level from 64 on", "", ""], ["8", "64", "512"], planning_row, count)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main("--quick" in sys.argv)
