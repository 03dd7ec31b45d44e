"""A training step of a Wan video model beside diffusers' own Ulysses, on two ranks under DDP."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, WanTransformer3DModel
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import ringspan
from benchmarks import link
from benchmarks.harness import in_turns, run_ranks
from benchmarks.report import Result

OURS, PEER = "ringspan", "diffusers' Ulysses"
HEADS, HEAD_DIM, TEXT_TOKENS = 4, 64, 128


def wan(quick: bool) -> list[Result]:
    results = []
    for frames, rounds in ((1, 1),) if quick else ((32, 5), (8, 15)):
        seconds = run_ranks(2, _seconds, frames, rounds, None)
        results.append(Result(f"Seconds for a step of Wan on loopback, {256 * frames:,} tokens, cp 2", seconds))
    return results


def wan_slow_link(quick: bool) -> list[Result]:
    frames, rate = (1, 1e9) if quick else (32, 12e6)
    seconds = run_ranks(2, _seconds, frames, 1 if quick else 3, rate)
    return [Result(f"Seconds for a step of Wan at {rate / 1e6:.0f} MB/s, {256 * frames:,} tokens, cp 2", seconds)]


def _model() -> Any:
    torch.manual_seed(0)
    sizes = {"num_attention_heads": HEADS, "attention_head_dim": HEAD_DIM, "text_dim": 256, "ffn_dim": 1024}
    return WanTransformer3DModel(num_layers=2, **sizes).train()


def _step(model: Any, batch: dict[str, Tensor], gradient_scale: int = 1) -> None:
    model.zero_grad()
    (model(**batch).sample.square().mean() * gradient_scale).backward()


def _seconds(frames: int, rounds: int, bytes_per_second: float | None) -> dict[str, float]:
    torch.manual_seed(1)
    batch = {"hidden_states": torch.randn(1, 16, frames, 32, 32), "timestep": torch.tensor([500.0])}
    batch["encoder_hidden_states"] = torch.randn(1, TEXT_TOKENS, 256)
    ours, peer = ringspan.parallelize(_model(), ringspan.init_mesh(cp=2), "ddp"), _model()
    peer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
    # Its gradients must be summed, and DDP averages them.
    steps = {OURS: partial(_step, ours, batch), PEER: partial(_step, DistributedDataParallel(peer), batch, 2)}
    for step in steps.values():
        step()
    for (name, mine), theirs in zip(ours.named_parameters(), peer.parameters(), strict=True):
        if (mine.grad - theirs.grad).norm() > 1e-3 * theirs.grad.norm() + 1e-7:
            raise ArithmeticError(f"The two differ in the gradient of {name}.")
    with link.limited(bytes_per_second) if bytes_per_second and dist.get_rank() == 0 else nullcontext():
        dist.barrier()
        return in_turns(steps, rounds)
