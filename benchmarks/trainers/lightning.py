"""CPU time of a step through Lightning's Trainer and Fabric, beside the same step under `ringspan.parallelize`.

torchrun --nproc-per-node 2 -m benchmarks.trainers.lightning [fsdp|ddp]
"""

import sys
import time
from typing import Any

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ringspan
from benchmarks.trainers.glue import LARGE, TINY, loop, make, medians, report
from ringspan.lightning import RingStrategy

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)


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
    return medians([lambda run=run: run(data_parallel, *make(width, length)) for run in (own_loop, trainer, fabric)])


if __name__ == "__main__":
    MESH = ringspan.init_mesh(cp=2)
    report(["Trainer", "Fabric"], measure(None, *TINY), measure(sys.argv[1] if sys.argv[1:] else "fsdp", *LARGE))
