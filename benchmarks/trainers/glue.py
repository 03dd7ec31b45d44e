"""What the trainers' benchmarks share: a model, a plain loop, and a comparison of CPU times.

The loops take turns, and each figure is the median of the steps, summed over the ranks. A trainer's own cost is
what it adds to a plain DDP loop without a ring, on a model so small that the noise does not hide it.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

STEPS, WARM_UP, ROUNDS = 8, 2, 6
TINY, LARGE = (16, 16), (192, 1024)  # the width and the sequence length


def make(width: int, length: int) -> tuple[Any, DataLoader]:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (STEPS, length))]
    return LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **sizes)), DataLoader(rows)


def loop(model: Any, optimizer: Any, batches: Iterable[Any], backward: Callable = torch.Tensor.backward) -> list[float]:
    times = []
    for batch in batches:
        times.append(time.process_time())
        backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return times


def trainer_settings() -> dict[str, Any]:
    """For transformers' Trainer, the step of `loop`."""
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    return quiet | {"use_cpu": True, "optim": "sgd", "max_grad_norm": 0.0, "max_steps": STEPS}


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.process_time())


def medians(runs: Sequence[Callable[[], list[float]]]) -> list[float]:
    """Each run gives the times at which its steps began."""
    steps = defaultdict(list)
    for _ in range(ROUNDS):
        for run in runs:
            steps[run] += [1000 * (end - start) for start, end in pairwise(run()[WARM_UP:])]
    dist.all_reduce(summed := torch.tensor(list(map(statistics.median, steps.values()))))
    return summed.tolist()


def report(names: Sequence[str], plain: list[float], ring: list[float]) -> None:
    """The first of each list is the plain loop's."""
    for place, name in enumerate(names if dist.get_rank() == 0 else (), 1):
        own = plain[place] - plain[0]
        print(
            f"{name}: {ring[place]:.1f} ms beside {ring[0]:.1f} ms under parallelize. Its own cost is {own:.1f} ms, "
            f"and the glue's {(ring[place] - own) / ring[0] - 1:+.1%}.",
            flush=True,
        )
