"""Padding, late positions and the replicas' balance in `PackedStream`, computed from drawn document lengths.

Also the time and memory that opening a large corpus takes, measured on sparse files. That needs Linux, and 20 bytes of
disk for each document.

python -m benchmarks.packing [--tables opening --documents 50000000 500000000]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.resident import resident_bytes
from ringspan.files.checked_file import BLOCK, checksums_of, update_checksums
from ringspan.training import Documents, PackedStream
from ringspan.training.packing import whole
from ringspan.training.packing.balance import attention_work, deal
from ringspan.training.packing.best_fit import best_fit, fewest_rows
from ringspan.training.packing.cut import CutRows
from ringspan.training.packing.sources import Row, make_sources, token_shares
from ringspan.training.packing.whole import WholeDocumentRows
from ringspan.training.tokens.token_folder import EDGES, TOKENS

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


def drawn(count: int, median: int, sigma: float, seed: int = 0) -> Documents:
    """No token is ever read, so they need no files."""
    sizes = torch.empty(count + 1).log_normal_(0, sigma, generator=torch.Generator().manual_seed(seed))
    edges = sizes.mul_(median).long().clamp_(min=1)
    edges[0] = 0
    return Documents(Path(), edges.cumsum_(0))


def packers(name: str, length: int) -> tuple[CutRows, WholeDocumentRows]:
    sources = make_sources([drawn(*source) for source in CORPORA[name]], None)
    shares = token_shares(sources, list(CORPORA[name].values()))
    return CutRows(sources, shares, length, 0), WholeDocumentRows(sources, shares, length, 0)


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
        cuts, wholes = ([attention_work(next(each)) for _ in range(STEPS * 64)] for each in packers(name, length))
        for rows, dp in (8, 8), (16, 4), (64, 16):
            cells = (slowest(costs, rows, dp, dealt) for costs, dealt in [(cuts, False), (cuts, True), (wholes, True)])
            yield [name, str(rows), str(dp), *cells]


def slowest(costs: list[int], rows: int, dp: int, dealt: bool) -> str:
    free, in_lockstep = [], []
    for step in torch.tensor(costs).split(rows)[:STEPS]:
        held = step[torch.tensor(deal(step.tolist(), dp))] if dealt else step.view(dp, -1)
        free.append(dp * held.sum(1).max() / step.sum())
        in_lockstep.append(dp * held.amax(0).sum() / step.sum())
    return f"{fmean(free):.2f} ({fmean(in_lockstep):.2f})"


def methods() -> Iterator[list[str]]:
    """For each method that follows best fit, the corpus and length at which leaving it out adds the most padding."""

    def waste(name: str, length: int) -> float:
        rows = packers(name, length)[1].preview()
        return 1 - int(sizes_of(rows).sum()) / (len(rows) * length)

    yield ["Method", "Where it matters most", "Padding", "Without it"]
    usual = {case: waste(*case) for case in product(CORPORA, LENGTHS)}
    without: dict[str, Any] = {"Rows closed by pairs": patch.object(WholeDocumentRows, "methods", [best_fit])}
    without["Remainders cut again"] = patch.object(whole, "spread_remainders", lambda pieces, rows, _: (pieces, rows))
    for method, left_out in without.items():
        with left_out:
            wastes = {case: waste(*case) for case in usual}
        worst = max(usual, key=lambda case: wastes[case] - usual[case])
        yield [method, f"{worst[0]}, rows of {worst[1]:,}", f"{usual[worst]:.2%}", f"{wastes[worst]:.2%}"]


def write_sparse(folder: Path, documents: int, checked: bool) -> None:
    """Web pages whose tokens take no disk. The CRC-32 of the token -1 is all ones, and zeros then leave it so."""
    folder.mkdir()
    tokens, step = 0, 1 << 22
    with (folder / EDGES).open("wb") as file:
        file.write(bytes(8))
        for first in range(0, documents, step):
            edges = tokens + drawn(min(step, documents - first), *WEB[1:], seed=first).edges[1:]
            file.write(edges.numpy().data)
            tokens = int(edges[-1])
    (folder / TOKENS).write_bytes(b"\xff" * 4)
    os.truncate(folder / TOKENS, 4 * tokens)
    if checked:
        update_checksums(folder / EDGES)
        blocks = -(-4 * tokens // BLOCK)
        with checksums_of(folder / TOKENS).open("wb") as file:
            file.write(bytes(4))
            for first in range(0, blocks, step):
                file.write(b"\xff" * 4 * min(step, blocks - first))


class OneReplica:
    """As much of a mesh as a stream reads."""

    device_type = "cpu"

    def get_local_rank(self, axis: str) -> int:
        return 0

    def __getitem__(self, axis: str) -> "OneReplica":
        return self

    def size(self) -> int:
        return 1


def start_a_run(folders: Sequence[Path], steps: int, options: dict[str, Any]) -> tuple[float, float]:
    """The CPU seconds until a resumed run has its first batch, and the peak megabytes added until `steps` more."""
    torch.set_num_threads(1)
    memory, start = resident_bytes(), time.process_time()
    whole_sources = [Documents.open(folder) for folder in folders]
    parts = [documents.hold_out(10**6) for documents in whole_sources]
    _ = [documents.edges_checksum for documents in (*whole_sources, *(held_out for _, held_out in parts))]
    stream = PackedStream([rest for rest, _ in parts], OneReplica(), 8, 32768, **options)  # type: ignore[arg-type]
    stream.load_state_dict(stream.state_dict())
    stream.describe()
    next(stream)
    seconds = time.process_time() - start
    for _batch in islice(stream, steps):
        pass
    return seconds, (resident_bytes("VmHWM") - memory) / 1e6


def measure_opening(folders: Sequence[Path], steps: int, **options: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
        return fresh_process.submit(start_a_run, folders, steps, options).result()


def opening(sizes: Sequence[int]) -> Iterator[list[str]]:
    """The files are in the page cache. 600 steps reach into the second window of "whole"."""
    yield ["Documents", "Folder", "cut", "cut, upsampled", "whole", "whole, upsampled"]
    for documents, checked in product(sizes, (True, False)):
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, "large"), Path(scratch, "small")]
            for folder, count in zip(folders, (documents * 4 // 5, documents // 5), strict=True):
                write_sparse(folder, count, checked)
            results = [
                measure_opening(folders, 600, packing=packing, weights=[3, 2], upsample=upsample)
                for packing, upsample in product(("cut", "whole"), (None, {8192: 4}))
            ]
        cells = (f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in results)
        yield [f"{documents:,}", "with checksums" if checked else "without", *cells]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (padding, methods, late_positions, balance)}
    tables["opening"] = lambda: opening(args.documents)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--documents", nargs="+", type=int, default=[50_000_000], help="for the table of opening")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tables:
        header, *body = tables[name]()
        print(*(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body]), "", sep="\n")
