"""Attention alone, on gloo ranks: time and bytes."""

from contextlib import ExitStack
from functools import partial
from statistics import fmean

import torch
import torch.distributed as dist

from benchmarks import link, rivals
from benchmarks.harness import Step, in_turns, on_rank_0, run_ranks
from benchmarks.plans import packed_row
from benchmarks.report import Result
from benchmarks.rivals import ONE_PROCESS, OURS, TORCH, ULYSSES

RIVALS: dict[str, rivals.Rival] = {OURS: rivals.ringspan_ring, TORCH: rivals.torch_ring, ULYSSES: rivals.ulysses}
# What the machine allows: every rank runs one process's whole job, all at once, and sends nothing.
CEILING = "no messages (the machine's ceiling)"
ROUNDS = 9
LINK_SHARE = 0.15  # of one process's time, for the row's K+V to cross the limited link


def loopback(quick: bool) -> list[Result]:
    tokens = 256 if quick else 8192
    values = run_ranks(2, _efficiency, RIVALS, [tokens], 1 if quick else ROUNDS)
    return [Result(f"Efficiency on plain loopback: {tokens:,} tokens, fp32, cp 2", values)]


def slow_link(quick: bool) -> list[Result]:
    tokens = 256 if quick else 8192
    values = run_ranks(2, _efficiency, RIVALS, [tokens], 1 if quick else ROUNDS, True)
    measure = f"Efficiency where the row's K+V takes {LINK_SHARE} of one process's time: {tokens:,} tokens, fp32, cp 2"
    return [Result(measure, values)]


def packed(quick: bool) -> list[Result]:
    """torch's ring and Ulysses cannot keep documents apart on a CPU without an S x S mask."""
    tokens = 2048 if quick else 16384
    ours = {OURS: rivals.ringspan_ring}
    rows = [packed_row(tokens, seed) for seed in range(1 if quick else 3)]
    runs = [run_ranks(2, _efficiency, ours, docs, 1 if quick else ROUNDS) for docs in rows]
    measure = f"Efficiency on packed rows, against each document alone: {tokens:,} tokens, cp 2, mean of {len(rows)}"
    return [Result(measure, {name: fmean(run[name] for run in runs) for name in runs[0]})]


def wire_bytes(quick: bool) -> list[Result]:
    values = run_ranks(8, _traffic, 1024 if quick else 4096)
    measure = "Bytes on the wire, in units of the row's K+V: bf16, one causal document, cp 8"
    return [Result(measure, values)]


def _efficiency(chosen: dict[str, rivals.Rival], docs: list[int], rounds: int, limit: bool = False) -> dict[str, float]:
    """One process's time over ranks x the rival's time."""
    row = rivals.random_row(sum(docs))
    _, whole_job = rivals.one_process(row, docs)
    alone = {ONE_PROCESS: on_rank_0(whole_job)}
    steps = rivals.checked_steps(chosen, row, docs)
    with ExitStack() as stack:
        if limit:
            crossing = LINK_SHARE * in_turns(alone, min(rounds, 3))[ONE_PROCESS]
            on_rank_0(lambda: stack.enter_context(link.limited(2 * row[1].nbytes / crossing)))()
        seconds = in_turns(alone | steps | {CEILING: whole_job}, rounds)
    efficiency = {name: seconds[ONE_PROCESS] / (dist.get_world_size() * seconds[name]) for name in steps}
    return efficiency | {CEILING: seconds[ONE_PROCESS] / seconds[CEILING]}


def _traffic(tokens: int) -> dict[str, float]:
    row = rivals.random_row(tokens, torch.bfloat16)
    chosen = {
        OURS: rivals.ringspan_ring,
        f"{OURS}, neighbour route": partial(rivals.ringspan_ring, route="neighbour"),
        TORCH: rivals.torch_ring,
    }
    steps = rivals.checked_steps(chosen, row, [tokens])
    return {name: _bytes_sent_by(step) / (2 * row[1].nbytes) for name, step in steps.items()}


def _bytes_sent_by(step: Step) -> int:
    def count() -> int:
        dist.barrier()
        sent = link.bytes_sent()
        dist.barrier()
        return sent

    before = count()
    step()
    return count() - before
