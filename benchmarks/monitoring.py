"""Whether a meter's figures point at a fault that was planted, and what measuring costs. Give it two idle cores."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import ringspan
from benchmarks import link
from benchmarks.harness import Step, run_ranks
from ringspan.comm import stalls, timeline
from ringspan.training.monitoring.meter import Costs, Meter
from ringspan_patches.features.reporting import WorkCounter

CONFIG = LlamaConfig(hidden_size=256, intermediate_size=704, num_hidden_layers=2, num_attention_heads=4, vocab_size=512)
HEADER = "| Fault | Tokens/s | Balance | Waiting | Slowest rank | Slowdown |\n|---|---|---|---|---|---|"
# All that runs for the sake of the figures, the ranges and the naming of a stall.
MEASURING = [
    *((timeline._Span, name) for name in ("__init__", "__enter__", "__exit__")),
    *((stalls, name) for name in ("count_messages", "count_collective")),
    (WorkCounter, "after_layers"),
    (Meter, "read"),
]


def training_step(cp: int, documents: list[int]) -> tuple[Any, Step]:
    """A model under FSDP, and a step on one row of these documents."""
    torch.manual_seed(0)
    model = ringspan.parallelize(AutoModelForCausalLM.from_config(CONFIG), ringspan.init_mesh(cp=cp))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    positions = torch.cat([torch.arange(length) for length in documents])[None]
    ids = torch.randint(CONFIG.vocab_size, positions.shape)

    def step() -> None:
        model(input_ids=ids, labels=ids, position_ids=positions, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def read(step: Step, steps: int) -> Costs:
    dist.barrier()
    meter = Meter()
    for _ in range(steps):
        step()
    return meter.read()


def faults(length: int, steps: int) -> dict[str, Costs]:
    """Each planted fault adds about half of a sound step's time, or more."""
    model, step = training_step(2, [length])
    found = {"None, cp 2": (sound := read(step, steps))}
    delay = sound.seconds / steps / 2 * dist.get_rank()
    with model.model.layers[0].mlp.register_forward_hook(ringspan.declare(lambda *_: time.sleep(delay))):
        found["Rank 1 sleeps in a layer"] = read(step, steps)
    found["Rank 1 sleeps in its loader"] = read(lambda: (time.sleep(delay), step()), steps)
    if link.is_private():
        dist.barrier()
        before = link.bytes_sent()
        read(step, 1)
        with ExitStack() as stack:
            if dist.get_rank() == 0:
                stack.enter_context(link.limited((link.bytes_sent() - before) / (1.5 * sound.seconds / steps)))
            found["The link is limited"] = read(step, steps)
    found["None, dp 2"] = read(training_step(1, [length])[1], steps)
    uneven = [length] if dist.get_rank() else [length // 32] * 32
    found["Replica 0 has short documents"] = read(training_step(1, uneven)[1], steps)
    return found


@contextmanager
def timing(methods: list[tuple[Any, str]]) -> Iterator[list[float]]:
    """Yields the CPU seconds of each outermost call of these methods."""
    seconds: list[float] = []
    running: list[float] = []

    def timed(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(time.thread_time())
            result, start = plain(*args, **kwargs), running.pop()
            if not running:
                seconds.append(time.thread_time() - start)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def cost_of_measuring(length: int, steps: int) -> tuple[float, float]:
    """CPU seconds in a step that is read at once: of the measuring, and of all."""
    (_, step), meter = training_step(2, [length]), Meter()
    start = time.thread_time()
    with timing(MEASURING) as seconds:
        for _ in range(steps):
            step()
            meter.read()
    return sum(seconds) / steps, (time.thread_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.monitoring", description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=5, help="for each fault")
    arguments = parser.parse_args()
    link.enter()
    print(HEADER)
    for fault, costs in run_ranks(2, faults, arguments.length, arguments.steps).items():
        shares = f"{costs.balance:.0%} | {costs.wait_share:.0%}"
        print(f"| {fault} | {costs.tokens_per_second:,.0f} | {shares} | {costs.slowest_rank} | {costs.slowdown:.2f}x |")
    if not link.is_private():
        print("| The link is limited | not measured: it needs `ip`, `tc` and the right to `unshare -n` | | | | |")
    print("\n| Row | Measuring, in CPU ms | Step, in CPU ms | Share |\n|---|---|---|---|")
    for length in arguments.length, 2 * arguments.length:
        ours, whole = run_ranks(2, cost_of_measuring, length, arguments.steps)
        print(f"| {length:,} | {1000 * ours:.1f} | {1000 * whole:,.0f} | {ours / whole:.2%} |")


if __name__ == "__main__":
    main()
