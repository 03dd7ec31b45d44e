"""What every rank runs: one row at a time on each ring, from the shortest to the longest."""

import gc
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan.cli.evaluate.job import EvalJob, Subject
from ringspan.cli.evaluate.needles import Needle
from ringspan.cli.evaluate.output import EvalOutput
from ringspan.cli.evaluate.report import DocumentScore, NeedleScore, Score
from ringspan.cli.launcher import RanksFailed
from ringspan.comm.failures import gather_objects
from ringspan.comm.mesh import device_of
from ringspan.errors import RingError, UnsupportedError
from ringspan_patches.model.head.logprobs import token_logprobs

Row = Tensor | Needle  # a tensor is a document
_TRIAL = torch.arange(16)  # a document whose score is thrown away


def measure(job: EvalJob, mesh: DeviceMesh) -> None:
    """One model is in memory at a time. Rank 0 prints and writes the results, even if the work ends early."""
    output = EvalOutput(job, mesh) if dist.get_rank() == 0 else None
    for subject in job.subjects[1:]:  # a refusal must not wait for the first model's long work
        _load(subject, mesh)
    try:
        for subject in job.subjects:
            _measure_subject(job, subject, mesh, output)
    finally:
        if output:
            output.finish()


def _load(subject: Subject, mesh: DeviceMesh) -> Any:
    gc.collect()  # the last model's hooks form cycles, which keep its weights
    name = subject.source.name
    try:
        model = subject.source.load(mesh)
        _score(model, _TRIAL, device_of(mesh))  # most refusals come with the first forward
    except ValueError as error:
        raise (UnsupportedError if isinstance(error, UnsupportedError) else ValueError)(f"{name}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RanksFailed(f"The weights of {name} do not fit. Use more ranks, or --dtype bfloat16.") from error
    return model


def _measure_subject(job: EvalJob, subject: Subject, mesh: DeviceMesh, output: EvalOutput | None) -> None:
    model, device = _load(subject, mesh), device_of(mesh)
    replica, replicas = mesh.get_local_rank("dp"), mesh["dp"].size()
    # Short rows come first, so that their results are safe if a long one does not fit. The replicas then also have
    # rows of like cost, and dynamic RoPE, which remembers its longest row, treats each row as a fresh model would.
    rows: list[Row] = sorted([*subject.documents, *subject.needles], key=len)
    reached = 0
    for first in range(0, len(rows), replicas):
        turn, started = rows[first : first + replicas], time.monotonic()
        # Drawing is slow, so the picture is brought up to date only before each step up in length.
        if output and (next_length := bisect_left(job.lengths, _asked_length(turn[-1]))) > reached:
            output.draw()
            reached = next_length
        # A replica that has no row left must still serve its shard of the weights.
        row = turn[replica] if replica < len(turn) else _TRIAL
        with _explaining_failure(job, subject, _asked_length(turn[-1])):
            scores = gather_objects(_score(model, row, device), mesh.get_group("dp"))[: len(turn)]
        if output:
            output.add(subject, scores)
            seconds = time.monotonic() - started
            for number, score in enumerate(scores, first + 1):
                progress = f"{output.label(subject)} {number}/{len(rows)}"
                print(f"[{progress}] {score} ({seconds:.1f} s)", file=sys.stderr, flush=True)


def _asked_length(row: Row) -> int:
    return row.length if isinstance(row, Needle) else len(row)


@torch.no_grad()
def _score(model: Any, row: Row, device: torch.device) -> Score:
    return _score_needle(model, row, device) if isinstance(row, Needle) else _score_document(model, row, device)


def _score_document(model: Any, document: Tensor, device: torch.device) -> DocumentScore:
    return DocumentScore(-token_logprobs(model, input_ids=document[None].to(device, torch.long))[0].cpu())


def _score_needle(model: Any, needle: Needle, device: torch.device) -> NeedleScore:
    """Greedy decoding writes the answer if each of its tokens is the likeliest after the right ones before it."""
    answer = torch.tensor(needle.answer, device=device)
    ids = torch.cat([needle.prompt().to(device), answer[:-1]])[None]
    # The logits are sharded, and only the answer's are computed. The slice is for a model that ignores the keyword.
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(answer)).logits[:, -len(answer) :].float()
    logprob = logits.log_softmax(-1).gather(-1, answer[None, :, None]).sum()
    is_greedy = (logits.argmax(-1) == answer).all()
    found = bool(is_greedy) and bool(logprob.isfinite())
    return NeedleScore(needle.length, needle.depth, needle.position, needle.code, found, float(logprob))


@contextmanager
def _explaining_failure(job: EvalJob, subject: Subject, length: int) -> Iterator[None]:
    """Say where a measurement failed. The other ranks are in a forward, and are ended when this one exits."""
    saved = f"Whatever was measured is in {job.output}."
    try:
        yield
    except RingError as error:
        raise RanksFailed(f"{subject.source.name} stopped at {length:,} tokens. {saved} {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RanksFailed(
            f"{subject.source.name} ran out of memory at {length:,} tokens. "
            f"Put more ranks in the ring, or ask for shorter --lengths. {saved}"
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    """Whether an error is for lack of memory. On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
