"""CPU time of a step through Lightning's Trainer and Fabric, beside the same step under `ringspan.parallelize`.

    torchrun --nproc-per-node 2 -m benchmarks.trainers.lightning [fsdp|ddp]

The loops take turns, and each figure is the median of the steps, summed over the ranks. The trainers' own cost is
what they add to a plain DDP loop without a ring, on a model so small that the noise does not hide it.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from ringspan.lightning import RingStrategy

STEPS, WARM_UP, ROUNDS = 8, 2, 6
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)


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


def own_loop(data_parallel: Any, model: Any, batches: DataLoader) -> list[float]:
    if data_parallel:
        model = ringspan.parallelize(model, MESH, data_parallel)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    return loop(model, torch.optim.SGD(model.parameters(), 1e-3), batches)


def strategy(data_parallel: Any) -> dict[str, Any]:
    chosen = RingStrategy(dist.get_world_size(), data_parallel) if data_parallel else "ddp"
    return {"strategy": chosen, "accelerator": "cpu", "devices": dist.get_world_size()}


def fabric(data_parallel: Any, model: Any, batches: DataLoader) -> list[float]:
    fabric = lightning.Fabric(**strategy(data_parallel))
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-3))
    return loop(model, optimizer, fabric.setup_dataloaders(batches, use_distributed_sampler=False), fabric.backward)


class Module(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.times = model, []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.times.append(time.process_time())
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


def trainer(data_parallel: Any, model: Any, batches: DataLoader) -> list[float]:
    settings = {"max_epochs": 1, "use_distributed_sampler": False, **QUIET, **strategy(data_parallel)}
    lightning.Trainer(**settings).fit(module := Module(model), batches)
    return module.times


def measure(data_parallel: str | None, width: int, length: int) -> list[float]:
    steps = defaultdict(list)
    for _ in range(ROUNDS):
        for run in own_loop, trainer, fabric:
            times = run(data_parallel, *make(width, length))
            steps[run] += [1000 * (end - start) for start, end in pairwise(times[WARM_UP:])]
    dist.all_reduce(medians := torch.tensor(list(map(statistics.median, steps.values()))))
    return medians.tolist()


if __name__ == "__main__":
    MESH = ringspan.init_mesh(cp=2)
    plain, ring = measure(None, 16, 16), measure(sys.argv[1] if sys.argv[1:] else "fsdp", 192, 1024)
    for place, name in enumerate(("Trainer", "Fabric") if dist.get_rank() == 0 else (), 1):
        own = plain[place] - plain[0]
        print(
            f"{name}: {ring[place]:.1f} ms beside {ring[0]:.1f} ms under parallelize. Its own cost is {own:.1f} ms, "
            f"and the glue's {(ring[place] - own) / ring[0] - 1:+.1%}."
        )
