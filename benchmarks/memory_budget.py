"""The option `memory` against checkpointing every layer, under a budget that half of the batches fit without any.

The simulated device gives the budget, the peak and each batch's rung. The CPU, which reports no memory and would choose
by the estimate alone, is timed on those rungs.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.report import Result
from ringspan.costs.hardware import GIB
from ringspan.planner.auto.feature import AutoMemory
from ringspan_patches.attach import enable_activation_checkpointing

VOCABULARY, ROUNDS = 512, 5
LENGTHS = [192 * count for count in (3, 7, 1, 5, 8, 2, 6, 4)]  # one sequence in each batch
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
RIVALS = {"full checkpointing": False, "full checkpointing that keeps attention": True}  # with `keep_attention`


def auto_memory(quick: bool) -> list[Result]:
    command = [sys.executable, "-m", "tests.simulated", sys.executable, "-m", "benchmarks.memory_budget"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    seconds = run_ranks(1, _seconds, found["rungs"], 1 if quick else ROUNDS)
    (ours, our_update), within = seconds["ringspan"], f"within a memory budget of {found['budget'] / 2**20:.0f} MiB"
    results = [Result(f"CPU seconds of forward and backward {within}", {n: x for n, (x, _) in seconds.items()})]
    for name in RIVALS:
        theirs, their_update = seconds[name]
        speeds = {"ringspan": theirs / ours, "with AdamW's step": (theirs + their_update) / (ours + our_update)}
        results.append(Result(f"Speed over {name} (target: at least 1.12)", speeds))
    return [
        *results,
        Result("Peak over the budget, simulated (target: at most 1)", {"ringspan": found["peak"] / found["budget"]}),
    ]


class _Run:
    """A small Llama in fp32, with AdamW, on one rank."""

    def __init__(self, checkpointed: bool = False, **options: Any) -> None:
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=8, use_cache=False, **SIZES))
        if checkpointed:
            enable_activation_checkpointing(model)
        self._model = ringspan.parallelize(model.train(), ringspan.init_mesh(), "ddp", **options)
        self._optimizer = torch.optim.AdamW(self._model.parameters())

    def step(self, tokens: int) -> tuple[float, float]:
        """The CPU seconds of the forward and backward, and of the optimizer."""
        ids = torch.randint(VOCABULARY, (1, tokens)).to(next(self._model.parameters()).device)
        start = time.process_time()
        self._model(input_ids=ids, labels=ids).loss.backward()
        middle = time.process_time()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return middle - start, time.process_time() - middle


def _budget() -> float:
    """Between the peaks of the two middle batches, without checkpointing."""
    run, peaks = _Run(), []
    run.step(16)  # makes the optimizer's state
    for tokens in statistics.median_low(LENGTHS), statistics.median_high(LENGTHS):
        torch.cuda.reset_peak_memory_stats()
        run.step(tokens)
        peaks.append(torch.cuda.max_memory_allocated())
    return statistics.mean(peaks)


def _on_the_device() -> dict[str, Any]:
    """The peak from the first step on, and the rungs of a second pass over the batches."""
    budget, choose, rungs = _budget(), AutoMemory._choose, []
    gc.collect()
    torch.cuda.reset_peak_memory_stats()

    def noted(*arguments: Any) -> int:
        rungs.append(choose(*arguments))
        return rungs[-1]

    run = _Run(memory=budget / GIB)
    with patch.object(AutoMemory, "_choose", noted):
        for tokens in LENGTHS * 2:
            run.step(tokens)
    return {"budget": budget, "peak": torch.cuda.max_memory_allocated(), "rungs": rungs[len(LENGTHS) :]}


def _seconds(rungs: list[int], rounds: int) -> dict[str, list[float]]:
    """With the budget and with full checkpointing. They take turns, and each batch counts with its median."""
    runs = [_Run(memory="auto"), *(_Run(checkpointed=True, keep_attention=keeps) for keeps in RIVALS.values())]
    choose, numbers = AutoMemory._choose, cycle(rungs)
    for run in runs:
        run.step(16)

    def as_on_the_device(*arguments: Any) -> int:
        choose(*arguments)  # for its time
        return next(numbers)

    with patch.object(AutoMemory, "_choose", as_on_the_device):
        times = torch.tensor([[[run.step(tokens) for run in runs] for tokens in LENGTHS] for _ in range(rounds)])
    return dict(zip(["ringspan", *RIVALS], times.median(0).values.sum(0).tolist(), strict=True))


if __name__ == "__main__":  # `auto_memory` starts this with the simulated device
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        print(json.dumps(_on_the_device()))
        dist.destroy_process_group()
