"""What the plans say, without running them: balance and traffic on packed rows."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.report import Result
from ringspan import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.pacing import Timetable, make_timetable
from ringspan.schedule.plan import make_plan

WHOLE_OR_ALL = "each document whole, or cut over all ranks"
Length = Callable[[random.Random], float]
LONG_TAILS: dict[str, Length] = {
    "log-normal, median 600, sigma 1": lambda rng: 600 * rng.lognormvariate(0, 1),
    "log-normal, median 1,000, sigma 2": lambda rng: 1000 * rng.lognormvariate(0, 2),
    "Pareto from 500, alpha 1.1": lambda rng: 500 * rng.paretovariate(1.1),
}


def packed_row(tokens: int, seed: int, length: Length = LONG_TAILS["log-normal, median 600, sigma 1"]) -> list[int]:
    rng, docs = random.Random(seed), []
    while tokens:
        docs.append(min(tokens, 1 + int(length(rng))))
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
        rings = [timetables(layout) for layout in each_row]
        imbalance[name] = max(map(time_over_ideal, rings))
        traffic[name] = max(map(keys_sent, rings)) / (7 * 131072)
    setting = f"packed 128K rows, cp 8, worst of {len(rows)}"
    return [
        Result(f"Time of the busiest rank, with its waits, over the mean work: {setting}", imbalance),
        Result(f"Keys sent, as a share of a full ring's: {setting}", traffic),
    ]


def sub_rings(quick: bool) -> list[Result]:
    rng, results = random.Random(0), []
    for name, docs, cp in [
        ("33 documents of 4,096 tokens", [4096] * 33, 8),
        ("500 documents of 900 to 1,100 tokens", [rng.randint(900, 1100) for _ in range(500)], 32),
    ]:
        layout = Layout.zigzag(docs, cp)
        fullest = max(layout.counts) * cp / sum(docs)
        measure = f"Tokens away from their document's rank: {name}, cp {cp} (fullest rank {fullest:.3f} of the mean)"
        results.append(Result(measure, {"ringspan": tokens_away(layout)}))

    cp = 8 if quick else 64
    for name, length in LONG_TAILS.items():
        rows = [packed_row(16384 * cp, seed, length) for seed in range(1 if quick else 8)]
        sent, slowest = {}, {}
        for rival, lay_out in ("ringspan", Layout.zigzag), (WHOLE_OR_ALL, partial(Layout.zigzag, sub_rings=False)):
            rings = [timetables(lay_out(docs, cp)) for docs in rows]
            sent[rival] = sum(map(keys_sent, rings)) / sum(map(sum, rows))
            slowest[rival] = max(map(time_over_ideal, rings))
        setting = f"{len(rows)} rows of {16384 * cp:,} tokens, cp {cp}, {name}"
        results += [
            Result(f"K/V sent in a forward, in units of the row's: {setting}", sent),
            Result("Time of the busiest rank in the worst of those rows, over the mean work", slowest),
        ]
    return results


def tokens_away(layout: Layout) -> float:
    """The share of tokens that are not on the rank that holds most of their document."""
    docs = len(layout.doc_lengths)
    doc = torch.arange(docs).repeat_interleave(torch.tensor(layout.doc_lengths))
    held = (doc * layout.cp + layout.owners.repeat_interleave(layout.sizes)).bincount(minlength=docs * layout.cp)
    return 1 - int(held.view(docs, layout.cp).amax(1).sum()) / len(doc)


def timetables(layout: Layout) -> list[Timetable]:
    mask = Mask.documents(layout.doc_lengths)
    return [make_timetable(make_plan(layout, mask, rank), layout, mask) for rank in range(layout.cp)]


def keys_sent(ring: list[Timetable]) -> int:
    return sum(each.block_size for timetable in ring for each in timetable.rounds)


def time_over_ideal(ring: list[Timetable]) -> float:
    work = sum(tiles.work for each in ring for tiles in (each.local, *(t for r in each.rounds for t in r.tiles)))
    return max(replay(ring, [0] * len(ring))) * len(ring) / work


def replay(ring: list[Timetable], starts: list[float]) -> list[float]:
    """When each rank ends the backward, which has the most waits. Time is in query-key pairs, and a link takes none.

    A rank posts a batch before each round. After the round it waits until its peers in that batch have posted too.
    """
    clock = [start + timetable.local_first.work for start, timetable in zip(starts, ring, strict=True)]
    rounds = len(ring[0].rounds)
    for number in range(rounds + 1):
        posted = list(clock)
        for rank, timetable in enumerate(ring):
            tiles = timetable.rounds[number].tiles if number < rounds else [timetable.local_last]
            done = posted[rank] + sum(each.work for each in tiles)
            # The second round's block was asked for at the very start.
            with_messages = [
                other for other in (number - 1, number + 1) if 0 <= other < rounds and (number, other) != (0, 1)
            ]
            clock[rank] = max([done, *(posted[peer] for other in with_messages for peer in _peers(timetable, other))])
    return clock


def _peers(timetable: Timetable, number: int) -> list[int]:
    transfers = timetable.rounds[number].fetches + timetable.rounds[number].give_backs
    return [transfer.source for transfer in transfers if transfer.incoming]
