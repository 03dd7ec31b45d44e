"""The speed of attention alone, forward and backward in bf16, and of the link between ranks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import ringspan
from ringspan.cli.check import rates
from ringspan.cli.check.clock import Work, warm_seconds
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Figures, Result, verdict
from ringspan.cli.check.torch_ring import peer_checks, torch_ring
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport, as_transport
from ringspan.kernels import able_kernels, choose_kernel
from ringspan.kernels.base import Kernel, Scoring
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan

LEAST_ON_ONE_GPU, LEAST_ON_SEVERAL = 0.95, 0.90  # efficiency
_PRODUCTS = 7  # two in the forward, and five in the backward, which computes the scores again
_MESSAGES = 8  # in one timing of the link, so that the barriers around them count for little


class WholeRow:
    """Causal documents of one length on one device, given straight to a kernel."""

    def __init__(self, tokens: int, job: CheckJob, documents: int = 1) -> None:
        self.q, self.k, self.v, self.grad = _random_operands(tokens, job)
        self.scoring = Scoring(job.sizes.head_dim**-0.5)
        docs = [tokens // documents] * documents
        self.tiles = make_plan(ringspan.Layout.zigzag(docs, 1), Mask.documents(docs), 0).local
        pairs = sum(length * (length + 1) // 2 for length in docs)
        self.flops = _PRODUCTS * 2 * pairs * job.sizes.timed_heads * job.sizes.head_dim

    def default_kernel(self) -> Kernel[Any]:
        return choose_kernel(self.q, self.v, self.scoring, tiles=[self.tiles])

    def work(self, kernel: Kernel[Any]) -> Work:
        return partial(self._attend, kernel, list(kernel.calls(self.tiles, 1, self.q.device)))

    def _attend(self, kernel: Kernel[Any], calls: list[Any]) -> None:
        for call in calls:
            q, k, v = self.q[:, call.queries], self.k[:, call.keys], self.v[:, call.keys]
            out, lse = kernel.forward(call, q, k, v, self.scoring)
            kernel.backward(call, self.grad[:, call.queries], q, k, v, out, lse, self.scoring)


def measure_kernel(name: str, job: CheckJob) -> Iterator[Result]:
    """Time the attention kernel that ringspan chooses by default."""
    row = WholeRow(2 * job.sizes.timed_tokens, job)
    kernel = row.default_kernel()
    tflops = _tflops(row, kernel, job)
    text = f"{kernel.name} reaches {tflops:.3g} TFLOP/s"
    yield Result(name, "measured", text, {"kernel": kernel.name, "kernel_tflops": tflops})


def measure_packed_kernel(name: str, job: CheckJob) -> Iterator[Result]:
    """Time the default kernel for packed sequences, which the fastest kernel may not support."""
    row = WholeRow(4 * job.sizes.timed_tokens, job, documents=2)
    kernel = row.default_kernel()
    tflops = _tflops(row, kernel, job)
    text = f"{kernel.name} reaches {tflops:.3g} TFLOP/s"
    yield Result(name, "measured", text, {"kernel": kernel.name, "packed_kernel_tflops": tflops})


def measure_other_kernels(name: str, job: CheckJob) -> Iterator[Result]:
    """Time the other kernels, to show whether the default is the fastest. The tiled one is known to be slow."""
    row = WholeRow(2 * job.sizes.timed_tokens, job)
    for kernel in able_kernels(row.q, row.v, row.scoring, [row.tiles]):
        if kernel is not row.default_kernel() and kernel.name != "tiled":
            tflops = _tflops(row, kernel, job)
            yield Result(f"{kernel.name} kernel", "measured", f"{tflops:.3g} TFLOP/s", {"tflops": tflops})


def _tflops(row: WholeRow, kernel: Kernel[Any], job: CheckJob) -> float:
    return row.flops / warm_seconds({"kernel": row.work(kernel)}, as_transport(None), job)["kernel"] / 1e12


def measure_played_ring(name: str, job: CheckJob) -> Iterator[Result]:
    """One GPU does the work of all ranks in turn, so any time beyond one fused call is the ring's own cost."""
    seconds = play_ring(job.sizes.played_ranks, partial(_time_ring_and_whole_row, job))[0]
    yield efficiency(name, seconds, devices=1, least=LEAST_ON_ONE_GPU if job.shows_speed else None)


def measure_ring(name: str, job: CheckJob) -> Iterator[Result]:
    seconds = _time_ring_and_whole_row(job, as_transport(_ring_group(job)))
    devices = min(job.gpus, job.ranks) or job.ranks
    if dist.get_rank() == 0:
        yield efficiency(name, seconds, devices, least=LEAST_ON_SEVERAL if job.shows_speed else None)


def efficiency(name: str, seconds: dict[str, float], devices: int, least: float | None) -> Result:
    """Divide the full sequence's best time on one device by the device time that the ring takes."""
    value = min(seconds["sdpa"], seconds["kernel"]) / (devices * seconds["ring"])
    figures: Figures = {"efficiency": value, "least": least}
    figures |= {f"{key}_seconds": time for key, time in seconds.items()}
    ring, sdpa, kernel = (f"{1000 * seconds[key]:.1f} ms" for key in ("ring", "sdpa", "kernel"))
    times = f"on one device the full sequence takes {sdpa} with torch's SDPA, and {kernel} with the ring's kernel"
    if least is None:
        return Result(name, "measured", f"{ring}, efficiency {value:.2f}, not judged here ({times})", figures)
    return Result(name, verdict(value >= least), f"{ring}, efficiency {value:.2f}, needs {least} ({times})", figures)


def _time_ring_and_whole_row(job: CheckJob, transport: Transport) -> dict[str, float]:
    tokens = transport.size * job.sizes.timed_tokens
    on_the_ring = partial(ringspan.ring_attention, layout=ringspan.Layout.zigzag([tokens], transport.size))
    works = {"ring": _autograd_work(partial(on_the_ring, group=transport), job.sizes.timed_tokens, job)}
    if transport.rank == 0:
        row = WholeRow(tokens, job)  # against torch's choice alone, a faster kernel would hide what the ring costs
        works |= {"sdpa": _autograd_work(_sdpa, tokens, job), "kernel": row.work(row.default_kernel())}
    else:
        works |= dict.fromkeys(["sdpa", "kernel"], lambda: None)
    return warm_seconds(works, transport, job)


def measure_torch_ring(kernel: str, name: str, job: CheckJob) -> Iterator[Result]:
    mesh, work = ringspan.init_mesh(cp=job.ranks)["cp"], _autograd_work(_sdpa, job.sizes.timed_tokens, job)
    positions = torch.arange(job.ranks * job.sizes.timed_tokens, device=job.device)[None].clone()
    with torch_ring(mesh, kernel, [positions]):  # it reads the row's length from them
        seconds = warm_seconds({"ring": work}, as_transport(mesh.get_group()), job)["ring"]
    yield Result(name, "measured", f"{1000 * seconds:.1f} ms", {"ring_seconds": seconds})


def measure_link(name: str, job: CheckJob) -> Iterator[Result]:
    """All ranks send a block of K/V to the next at once, as in a ring step."""
    group, rank, sizes = _ring_group(job), dist.get_rank(), job.sizes
    shape = 2, sizes.timed_tokens, sizes.timed_kv_heads, sizes.head_dim
    sent, received = (torch.zeros(shape, dtype=torch.bfloat16, device=job.device) for _ in range(2))

    def pass_blocks_on() -> None:
        for _ in range(_MESSAGES):
            receive = dist.P2POp(dist.irecv, received, (rank - 1) % job.ranks, group)
            send = dist.P2POp(dist.isend, sent, (rank + 1) % job.ranks, group)
            for transfer in dist.batch_isend_irecv([receive, send]):
                transfer.wait()

    rate = _MESSAGES * sent.nbytes / warm_seconds({"link": pass_blocks_on}, as_transport(group), job)["link"] / 1e9
    text = f"{rate:.3g} GB/s in one direction" + ("" if job.shows_speed else ", over loopback")
    yield Result(name, "measured", text, {"link_gb_per_second": rate, "message_bytes": sent.nbytes})


def _ring_group(job: CheckJob) -> dist.ProcessGroup:
    """Make a process group as `init_mesh` does for a job's ring, whose settings differ from the default's."""
    return ringspan.init_mesh(cp=job.ranks).get_group("cp")


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Looked up at each call, because torch's ring replaces it.
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _autograd_work(attend: Callable[..., Tensor], tokens: int, job: CheckJob) -> Work:
    *operands, grad = (x.transpose(1, 2) for x in _random_operands(tokens, job))
    leaves = [x.requires_grad_() for x in operands]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, grad)


def _random_operands(tokens: int, job: CheckJob) -> list[Tensor]:
    """q, k, v and the output's gradient, each [1, tokens, heads, dim]."""
    sizes = job.sizes
    heads = sizes.timed_heads, sizes.timed_kv_heads, sizes.timed_kv_heads, sizes.timed_heads
    return [torch.randn(1, tokens, count, sizes.head_dim, dtype=torch.bfloat16, device=job.device) for count in heads]


ON_ONE_GPU = [
    Check("ring in one process", measure_played_ring),
    Check("default kernel", measure_kernel),
    Check("default kernel for packed sequences", measure_packed_kernel),
    Check("other kernels", measure_other_kernels),
    *rates.CHECKS,
]
BETWEEN_RANKS = [
    Check("link", measure_link),
    Check("ringspan's ring", measure_ring),
    *peer_checks("torch's ring", measure_torch_ring),
]
