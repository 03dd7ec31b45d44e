"""CPU time of a Trainer's step in Ray Train, beside the same step under `ringspan.parallelize` on the same workers.

python -m benchmarks.trainers.ray
"""

import tempfile
from functools import partial
from typing import Any

import torch
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments

import ringspan
from benchmarks.trainers.glue import LARGE, STEPS, TINY, StepTimes, loop, make, medians, report, trainer_settings
from tests.support.ray import fit_on_two_workers


def own_loop(mesh: Any, size: tuple[int, int]) -> list[float]:
    model, batches = make(*size)
    model = ringspan.parallelize(model, mesh, "ddp") if mesh else torch.nn.parallel.DistributedDataParallel(model)
    return loop(model, torch.optim.SGD(model.parameters(), 1e-3), batches)


def trainer(replicas: int, size: tuple[int, int]) -> list[float]:
    import ray.train  # only after the cluster's settings are in the environment
    from ray.data.collate_fn import NumpyBatchCollateFn
    from ray.train.huggingface.transformers import prepare_trainer

    class Collate(NumpyBatchCollateFn):
        def __call__(self, rows: dict) -> dict[str, torch.Tensor]:
            return dict.fromkeys(("input_ids", "labels"), torch.arange(size[1])[None] + int(rows["id"][0]))

    data = ray.train.get_dataset_shard(str(replicas)).iter_torch_batches(batch_size=1, collate_fn=Collate())
    with tempfile.TemporaryDirectory() as folder:
        args, steps = TrainingArguments(folder, **trainer_settings()), StepTimes()
        prepare_trainer(Trainer(make(*size)[0], args, train_dataset=data, callbacks=[steps])).train()
    return steps.times


def on_a_worker() -> None:
    plain = medians([partial(own_loop, None, TINY), partial(trainer, 2, TINY)])
    AcceleratorState._reset_state()
    ringspan.enable(cp=2)
    ring = medians([partial(own_loop, ringspan.init_mesh(cp=2), LARGE), partial(trainer, 1, LARGE)])
    report(["Ray Train"], plain, ring)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        fit_on_two_workers(on_a_worker, {str(replicas): replicas * STEPS for replicas in (1, 2)}, home)
