"""The ring's output, dQ, dK and dV against dense attention in float64."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ringspan import Layout, UnsupportedError
from ringspan.attention.ring import RingAttention
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Result, verdict
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport, as_transport
from ringspan.kernels import able_kernels, all_kernels, merge
from ringspan.kernels.base import Scoring
from ringspan.kernels.sparse import SparseKernel
from ringspan.options import Options
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan

_KV_HEADS = 2
_ALL_KERNELS = all_kernels()
_SPARSE_NAMES = {kernel.name for kernel in _ALL_KERNELS if isinstance(kernel, SparseKernel)}


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = torch.bfloat16
    packed: bool = False
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    budget: int | None = None  # each query selects this many of the keys that the mask leaves it
    latent: bool = False  # all heads share one V, and a key is that V followed by a narrow K (absorbed MLA)
    heads: int = 4
    options: Options = Options()  # noqa: RUF009 (it is frozen)


_KERNEL_CASES = {
    "one document": Case(),
    "fp16, neighbour route": Case(torch.float16, options=Options(route="neighbour")),
    "packed": Case(packed=True),
    "packed, fp32": Case(torch.float32, packed=True),
    "window and softcap": Case(window=37, softcap=2.0),
    "two-sided window": Case(packed=True, causal=False, window=37),
}
_SPARSE_CASES = {
    "selected keys": Case(budget=50),
    "packed, on a latent": Case(packed=True, budget=50, latent=True),
    "fp16, neighbour route": Case(torch.float16, budget=50, options=Options(route="neighbour")),
    "80 heads on a latent": Case(budget=50, latent=True, heads=80),  # the fused ones have other code above 16 and 64
}
_PACKAGES = {"flash_mla": "flash_mla and nvidia-cudnn-frontend", "listed": "triton"}


class Problem:
    """One case's inputs, the same on every rank. Tensors are [1, tokens, heads, dim]."""

    def __init__(self, case: Case, job: CheckJob) -> None:
        self.case, self.is_played = case, job.ranks == 1
        cp, dim = job.sizes.played_ranks if self.is_played else job.ranks, job.sizes.head_dim
        tokens = cp * job.sizes.checked_tokens // (4 if case.heads > 16 else 1)  # the reference holds all scores
        self.docs = packed_documents(tokens) if case.packed else [tokens]
        self.layout, self.mask = Layout.zigzag(self.docs, cp), Mask.documents(self.docs, case.causal, case.window)
        kv_heads, k_dim, v_dim = (1, dim // 2, 4 * dim) if case.latent else (_KV_HEADS, dim, dim)
        q_dim = k_dim + v_dim * case.latent
        generator = torch.Generator().manual_seed(0)
        self.q, self.k, self.v, self.grad = (
            torch.randn(1, tokens, *shape, generator=generator).to(job.device, case.dtype)
            for shape in [(case.heads, q_dim), (kv_heads, k_dim), (kv_heads, v_dim), (case.heads, v_dim)]
        )
        self.visible, selected = self._unmasked(), None  # [queries, keys]
        if case.budget:
            draws = torch.rand(tokens, tokens, generator=generator).masked_fill(~self.visible, -1)
            best, keys = draws.topk(min(case.budget, tokens))
            self.visible &= torch.zeros_like(self.visible).scatter(1, keys, True)
            selected = keys.masked_fill(best < 0, -1).to(job.device, torch.int32)
        self.scoring = Scoring(q_dim**-0.5, case.softcap, selected=selected, keys_begin_with_values=case.latent)

    def is_taken_by(self, kernel_name: str) -> bool:
        plans = [make_plan(self.layout, self.mask, rank, self.case.options.route) for rank in range(self.layout.cp)]
        tiles = [tiles for plan in plans for tiles in plan.all_tiles]
        return any(kernel.name == kernel_name for kernel in able_kernels(self.q, self.v, self.scoring, tiles))

    def judge(self, name: str, kernel_name: str = "auto") -> Result:
        attend = partial(self._on_the_ring, replace(self.case.options, kernel=kernel_name))
        results = play_ring(self.layout.cp, attend)[0] if self.is_played else attend(as_transport(None))
        errors = [(result - exact).norm() / exact.norm() for result, exact in zip(results, self._dense(), strict=True)]
        # Rounding the exact result to the dtype already costs about a fifth of this.
        error, allowed = float(torch.stack(errors).max()), max(torch.finfo(self.case.dtype).eps, 1e-5)
        text = f"relative error {error:.1e}, allowed {allowed:.1e}"
        return Result(name, verdict(error < allowed), text, {"error": error, "allowed": allowed})

    def _on_the_ring(self, options: Options, transport: Transport) -> list[Tensor]:
        transport.all_gather(self.q.new_zeros(1))  # NCCL needs every rank in a group's first operation
        *leaves, grad = (self.layout.shard(x, transport.rank, dim=1) for x in (self.q, self.k, self.v, self.grad))
        q, k, v = (x.requires_grad_() for x in leaves)
        scoring = self.scoring
        if scoring.selected is not None:
            scoring = replace(scoring, selected=self.layout.shard(scoring.selected, transport.rank, dim=0))
        out = RingAttention(self.layout, self.mask, transport, options, grad.device)(q, k, v, scoring)
        results = out.detach(), *torch.autograd.grad(out, leaves, grad)
        return [self.layout.unshard(x, transport, dim=1) for x in results]

    def _dense(self) -> list[Tensor]:
        """The definition of attention. It shares no code with the ring, not even the mask."""
        leaves = [x.double().requires_grad_() for x in (self.q, self.k, self.v)]
        q, k, v = (x.repeat_interleave(self.case.heads // x.shape[2], dim=2).transpose(1, 2) for x in leaves)
        if self.case.latent:
            k = torch.cat([v, k], dim=-1)
        scores = self.scoring.scale * q @ k.mT
        if softcap := self.case.softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = scores.masked_fill(~self.visible.to(scores.device), -torch.inf).softmax(-1)
        out = (weights @ v).transpose(1, 2)
        return [out.detach(), *torch.autograd.grad(out, leaves, self.grad.double())]

    def _unmasked(self) -> Tensor:
        document = torch.arange(len(self.docs)).repeat_interleave(torch.tensor(self.docs))
        distance = torch.arange(len(document))[:, None] - torch.arange(len(document))
        visible = document[:, None] == document
        if self.case.causal:
            visible &= distance >= 0
        if self.case.window:
            visible &= distance.abs() < self.case.window
        return visible


def packed_documents(tokens: int) -> list[int]:
    """Return document lengths: long ones that the ring shards, and some too short to shard."""
    return [tokens // 2, 1, 7, tokens - tokens // 2 - 8]


def check_kernel(kernel_name: str, name: str, job: CheckJob) -> Iterator[Result]:
    """Check one kernel on every case that it supports."""
    cases = _SPARSE_CASES if kernel_name in _SPARSE_NAMES else _KERNEL_CASES
    problems = {label: Problem(case, job) for label, case in cases.items()}
    taken = {label: problem for label, problem in problems.items() if problem.is_taken_by(kernel_name)}
    if not taken:
        yield Result(name, "skipped", _why_unable(kernel_name))
    for label, problem in taken.items():
        yield _judge_kernel(f"{name}, {label}", problem, kernel_name)


def _judge_kernel(name: str, problem: Problem, kernel_name: str) -> Result:
    if not problem.is_played:  # a refusal must end all ranks, because the others may be waiting for this one
        return problem.judge(name, kernel_name)
    with warnings.catch_warnings(record=True) as warned:
        try:
            return problem.judge(name, kernel_name)
        except UnsupportedError:
            return _refused(name, warned)


def _refused(name: str, warned: list[warnings.WarningMessage]) -> Result:
    """Report a kernel that failed its self-check. The reason is in a warning, which is given only once."""
    return Result(name, "failed", " ".join(["its self-check refused it.", *(str(each.message) for each in warned)]))


def _why_unable(kernel_name: str) -> str:
    kernel = next(kernel for kernel in _ALL_KERNELS if kernel.name == kernel_name)
    if not getattr(kernel, "installed", True):
        return f"it needs the package {getattr(kernel, 'distribution', None) or _PACKAGES[kernel_name]}"
    return "it does not run on this device"


def check_options(options: Options, name: str, job: CheckJob) -> Iterator[Result]:
    if job.ranks % options.head_parallel:
        yield Result(name, "skipped", f"it needs a multiple of {options.head_parallel} ranks")
        return
    yield Problem(Case(options=options), job).judge(f"{name}, one document")
    yield Problem(Case(packed=True, options=options), job).judge(f"{name}, packed")


def check_merge(name: str, job: CheckJob) -> Iterator[Result]:
    """Check the fused merge. If it fails its self-check, the plain one runs, so no other check notices."""
    if not job.gpus:
        yield Result(name, "skipped", "it does not run on this device")
        return
    with warnings.catch_warnings(record=True) as warned:
        is_fused = merge.chosen_merge(job.device, torch.bfloat16, job.sizes.head_dim) is not merge.plain_merge
    yield Result(name, "ok", "it passed its self-check") if is_fused else _refused(name, warned)


_EVERY_KERNEL = [Check(f"{kernel.name} kernel", partial(check_kernel, kernel.name)) for kernel in _ALL_KERNELS]
PLAYED = [Check("fused merge", check_merge, needs=("triton",)), *_EVERY_KERNEL]
BETWEEN_RANKS = [
    Check("direct route", partial(check_options, Options())),
    Check("neighbour route", partial(check_options, Options(route="neighbour"))),
    Check("head parallelism", partial(check_options, Options(head_parallel=2))),
    *_EVERY_KERNEL,
]
