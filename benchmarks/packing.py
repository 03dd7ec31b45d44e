"""Padding, late positions and the replicas' balance in `PackedStream`, computed from drawn document lengths.

python -m benchmarks.packing
"""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from ringspan.training import Documents
from ringspan.training.packing.balance import attention_work, deal
from ringspan.training.packing.best_fit import fewest_rows
from ringspan.training.packing.cut import CutRows
from ringspan.training.packing.sources import Row, make_sources, token_shares
from ringspan.training.packing.whole import WholeRows

# Each source's documents, the median and sigma of their log-normal lengths, and its weight.
WEB, CODE, BOOKS = (500_000, 600, 1.1), (200_000, 900, 1.7), (5000, 90_000, 0.8)
CORPORA = {
    "Web pages": {WEB: 1},
    "Code": {CODE: 1},
    "Books": {BOOKS: 1},
    "Papers": {(50_000, 11_000, 0.6): 1},
    "Chats": {(500_000, 300, 0.7): 1},
    "Web, code and books, 3:2:5": {WEB: 3, CODE: 2, BOOKS: 5},
    "1,000 web pages": {(1000, 600, 1.1): 1},
    "20 books": {(20, 90_000, 0.8): 1},
    "Even lengths near 2,700": {(50_000, 2700, 0.3): 1},
    "Even lengths near 5,000": {(50_000, 5000, 0.1): 1},
}
LENGTHS = 8192, 32768, 131072
STEPS = 64


def drawn(count: int, median: int, sigma: float) -> Documents:
    """No token is ever read, so they need no files."""
    sizes = torch.empty(count + 1).log_normal_(0, sigma, generator=torch.Generator().manual_seed(0))
    edges = sizes.mul_(median).long().clamp_(min=1)
    edges[0] = 0
    return Documents(Path(), edges.cumsum_(0))


def packers(name: str, length: int) -> tuple[CutRows, WholeRows]:
    sources = make_sources([drawn(*source) for source in CORPORA[name]], None)
    shares = token_shares(sources, list(CORPORA[name].values()))
    return CutRows(sources, shares, length, 0), WholeRows(sources, shares, length, 0)


def sizes_of(rows: list[Row]) -> Tensor:
    return torch.tensor([piece.size for row in rows for piece in row])


def padding() -> Iterator[list[str]]:
    """In the first window. From 2% on, the least that any packing of the same pieces could have is in brackets."""
    yield ["Padding", *(f"{length:,}" for length in LENGTHS)]
    for name in CORPORA:
        cells = [name]
        for length in LENGTHS:
            sizes = sizes_of(rows := packers(name, length)[1].preview())
            ours, least = (1 - sizes.sum() / (count * length) for count in (len(rows), fewest_rows(sizes, length)))
            cells.append(f"{ours:.2%}" + f" ({least:.2%})" * bool(ours >= 0.02))
        yield cells


def late_positions() -> Iterator[list[str]]:
    yield ["Tokens in the last quarter of the positions, cut / whole", *(f"{length:,}" for length in LENGTHS)]
    for name in "Web pages", "Code", "Books", "Papers", "Web, code and books, 3:2:5":
        cells = [name]
        for length in LENGTHS:
            samples = (sizes_of(packer.preview()) for packer in packers(name, length))
            shares = ((sizes - 0.75 * length).clamp(min=0).sum() / sizes.sum() for sizes in samples)
            cells.append(" / ".join(f"{share:.1%}" for share in shares))
        yield cells


def balance(length: int = 32768) -> Iterator[list[str]]:
    """The slowest replica's attention work over the mean. In brackets, if all wait for each other after each row."""
    yield ["Corpus", "rows", "dp", "cut", "cut, `balance=True`", "whole"]
    for name in "Web pages", "Code", "Web, code and books, 3:2:5":
        cut, whole = ([attention_work(next(each)) for _ in range(STEPS * 64)] for each in packers(name, length))
        for rows, dp in (8, 8), (16, 4), (64, 16):
            cells = (slowest(costs, rows, dp, dealt) for costs, dealt in [(cut, False), (cut, True), (whole, True)])
            yield [name, str(rows), str(dp), *cells]


def slowest(costs: list[int], rows: int, dp: int, dealt: bool) -> str:
    free, in_lockstep = [], []
    for step in torch.tensor(costs).split(rows)[:STEPS]:
        held = step[torch.tensor(deal(step.tolist(), dp))] if dealt else step.view(dp, -1)
        free.append(dp * held.sum(1).max() / step.sum())
        in_lockstep.append(dp * held.amax(0).sum() / step.sum())
    return f"{fmean(free):.2f} ({fmean(in_lockstep):.2f})"


def first_row(documents: int = 100_000_000) -> Iterator[list[str]]:
    yield [f"CPU seconds until the first row of 32,768 tokens, of {documents:,} web pages", "whole"]
    corpus = drawn(documents, *WEB[1:])
    for name, upsample in ("Without upsampling", None), ("With `upsample={8192: 4}`", {8192: 4}):
        start = time.process_time()
        next(WholeRows(make_sources(corpus, upsample), [1.0], 32768, 0))
        yield [name, f"{time.process_time() - start:.1f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for table in padding, late_positions, balance, first_row:
        header, *body = table()
        print(*(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body]), "", sep="\n")
