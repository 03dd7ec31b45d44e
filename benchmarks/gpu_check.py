"""Check every kernel on this machine's GPUs against float64, then time a ring against one fused call."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import ringspan
from benchmarks.harness import Step, in_turns, run_ranks
from ringspan import Layout, UnsupportedError, ring_attention
from ringspan.attention.ring import RingAttention
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport, as_transport
from ringspan.kernels import able_kernels, choose_kernel
from ringspan.kernels.base import Scoring
from ringspan.kernels.merge import gpu_merge, plain_merge
from ringspan.options import Options
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from tests.support.dense import dense, errors, random_inputs

Line = tuple[str, bool]  # what was measured, and whether it is good enough


@dataclass(frozen=True)
class Sizes:
    """The defaults are Llama-8B's."""

    played_ranks: int = 8
    timed_tokens: int = 8192  # per rank
    checked_tokens: int = 256  # per rank: two chunks of the least length that cuDNN takes
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    rounds: int = 5


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = torch.bfloat16
    packed: bool = False
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    route: str = "direct"


CASES = {
    "one document": Case(),
    "fp16, neighbour route": Case(torch.float16, route="neighbour"),
    "packed": Case(packed=True),
    "packed, fp32": Case(torch.float32, packed=True),
    "window and softcap": Case(window=37, softcap=2.0),
    "two-sided window": Case(packed=True, causal=False, window=37),
}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use, so nothing was checked.")
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failures = 0
    for world, part in (1, check_one_device), (gpus, check_all_devices):
        for text, good in run_ranks(world, part, "cuda", Sizes(), cuda=True):
            print("ok    " if good else "FAILED", text, flush=True)
            failures += not good
    sys.exit(f"{failures} checks failed." if failures else 0)


def check_one_device(device_type: str, sizes: Sizes) -> list[Line]:
    device = torch.empty(0, device=device_type).device
    fused = device_type == "cpu" or gpu_merge(device, torch.bfloat16, sizes.dim) is not plain_merge
    lines = _exactness(partial(play_ring, sizes.played_ranks), sizes.played_ranks, device, sizes)
    seconds = play_ring(sizes.played_ranks, partial(_time, device=device, sizes=sizes))[0]
    return [("the merge's self-check", fused), *lines, _efficiency(seconds, devices=1, least=0.95)]


def check_all_devices(device_type: str, sizes: Sizes) -> list[Line]:
    device, world = torch.empty(0, device=device_type).device, dist.get_world_size()
    lines = [_check_model(device, world)]
    if world > 1:
        transport = as_transport(None)
        transport.all_gather(torch.zeros(1, device=device))  # NCCL needs every rank in a group's first operation
        lines += _exactness(lambda play: [play(transport)], world, device, sizes)
        lines.append(_efficiency(_time(transport, device, sizes), devices=world, least=0.9))
    return lines


def _exactness(launch: Callable[..., list[Tensor]], cp: int, device: torch.device, sizes: Sizes) -> list[Line]:
    """Every case on every kernel that takes it. `launch` runs a function of the transport on this process's ranks."""
    lines, tokens = [], cp * sizes.checked_tokens
    for label, case in CASES.items():
        docs = [tokens // 2, 1, 7, tokens // 2 - 8] if case.packed else [tokens]
        layout, mask = Layout.zigzag(docs, cp), Mask.documents(docs, case.causal, case.window)
        inputs = random_inputs(tokens, heads=4, kv_heads=2, dim=sizes.dim, dtype=case.dtype)
        expected = dense(inputs, docs, case.causal, case.window, softcap=case.softcap)
        inputs, scoring = [x.to(device) for x in inputs], Scoring(sizes.dim**-0.5, case.softcap)
        plans = [make_plan(layout, mask, rank, case.route) for rank in range(cp)]
        tiles = [part for plan in plans for part in plan.all_tiles]
        for kernel in able_kernels(inputs[0], inputs[2], scoring, tiles):
            text = f"{kernel.name} kernel, cp {cp}, {label}"
            options = Options(route=case.route, kernel=kernel.name)
            try:
                error = float(launch(partial(_error, inputs, expected, layout, mask, scoring, options))[0])
                lines.append((f"{text}: relative error {error:.1e}", error < max(torch.finfo(case.dtype).eps, 1e-5)))
            except UnsupportedError:
                lines.append((f"{text}: refused by its self-check", False))
    return lines


def _error(
    inputs: list[Tensor],
    expected: list[Tensor],
    layout: Layout,
    mask: Mask,
    scoring: Scoring,
    options: Options,
    transport: Transport,
) -> Tensor:
    """The largest among the output, dQ, dK and dV."""
    *leaves, grad = (layout.shard(x, transport.rank, dim=1) for x in inputs)
    out = RingAttention(layout, mask, transport, options, grad.device)(*(x.requires_grad_() for x in leaves), scoring)
    results = out.detach(), *torch.autograd.grad(out, leaves, grad)
    return errors([layout.unshard(x, transport, dim=1).cpu() for x in results], expected).max()


def _time(transport: Transport, device: torch.device, sizes: Sizes) -> dict[str, float]:
    """Forward and backward of the ring, and of the whole row on rank 0."""
    layout = Layout.zigzag([transport.size * sizes.timed_tokens], transport.size)

    def barrier() -> None:
        transport.all_gather(torch.zeros(1, device=device)).cpu()  # the copy waits for the device

    steps = {"ring": _autograd_step(partial(ring_attention, layout=layout, group=transport), sizes, device)}
    whole = replace(sizes, timed_tokens=sum(layout.doc_lengths))
    sdpa = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    for name, make in ("torch's own choice", partial(_autograd_step, sdpa)), ("the ring's kernel", _kernel_step):
        steps[name] = make(whole, device) if transport.rank == 0 else lambda: None
    in_turns(steps, 1, barrier)  # compiles, and builds cuDNN's graphs
    return in_turns(steps, sizes.rounds, barrier)


def _efficiency(seconds: dict[str, float], devices: int, least: float) -> Line:
    efficiency = min(time for name, time in seconds.items() if name != "ring") / (devices * seconds["ring"])
    times = ", ".join(f"{name} {1000 * time:.0f} ms" for name, time in seconds.items())
    return f"efficiency on {devices} device(s): {efficiency:.2f}, must reach {least} ({times})", efficiency >= least


def _row(sizes: Sizes, device: torch.device) -> list[Tensor]:
    heads = sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads
    return [torch.randn(1, sizes.timed_tokens, n, sizes.dim, dtype=torch.bfloat16, device=device) for n in heads]


def _autograd_step(attend: Callable[..., Tensor], sizes: Sizes, device: torch.device) -> Step:
    *leaves, grad = (x.transpose(1, 2).requires_grad_() for x in _row(sizes, device))
    return lambda: torch.autograd.grad(attend(*leaves), leaves, grad)


def _kernel_step(sizes: Sizes, device: torch.device) -> Step:
    """Against torch's choice alone, a faster kernel would hide what the ring costs."""
    (q, k, v, grad), scoring = _row(sizes, device), Scoring(sizes.dim**-0.5)
    tiles = make_plan(Layout.zigzag([sizes.timed_tokens], 1), Mask.documents([sizes.timed_tokens]), 0).local
    kernel = choose_kernel(q, v, scoring, tiles=[tiles])
    (call,) = kernel.calls(tiles, 1, device)
    return lambda: kernel.backward(call, grad, q, k, v, *kernel.forward(call, q, k, v, scoring), scoring)


def _check_model(device: torch.device, world: int) -> Line:
    """A small Llama in fp32, under `parallelize` with FSDP, against the plain model."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama() -> torch.nn.Module:
        torch.manual_seed(0)
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **shape)).to(device)

    plain, spread = llama(), ringspan.parallelize(llama(), ringspan.init_mesh(cp=world))
    ids = torch.randint(256, (2, 301), generator=torch.Generator().manual_seed(0)).to(device)
    for model in plain, spread:
        model(input_ids=ids, labels=ids).loss.backward()
    grads = [weight.grad.full_tensor() for weight in spread.parameters()]
    error = float(errors(grads, [weight.grad for weight in plain.parameters()]).max())
    return f"Llama's gradients under FSDP, cp {world}: relative error {error:.1e}", error < 1e-5


if __name__ == "__main__":
    main()
