"""Scripts that multiply their steps by `num_processes`, against the learning rates of one process."""

import argparse
import io
import json
import math
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils import DummyOptim, DummyScheduler
from omegaconf import OmegaConf
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    SequentialLR,
)
from torch.utils.data import DataLoader
from transformers import get_scheduler, get_wsd_schedule

import ringspan
from ringspan import UnsupportedError
from ringspan_patches.integrations.accelerate.rank_counts import begin_set_up
from tests.integrations.common import auto_config, collate, samples, weights
from tests.integrations.test_accelerate import make_accelerator
from tests.support.breadth import slow
from tests.support.models import assert_same, plain_batch, tiny_model

STEPS = 10


class OwnWarmup(LRScheduler):
    def __init__(self, optimizer, settings):
        self.warmup = settings.warmup
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * min(1, (self.last_epoch + 1) / self.warmup) for lr in self.base_lrs]


def linear(optimizer, warmup, total):
    return get_scheduler("linear", optimizer, warmup, total)


def with_a_warm_up(optimizer, warmup, total):
    parts = [LinearLR(optimizer, total_iters=warmup), CosineAnnealingLR(optimizer, total - warmup)]
    return SequentialLR(optimizer, parts, [warmup])


def in_a_closure(optimizer, warmup):
    return LambdaLR(optimizer, lambda step: min(1, step / warmup))


def in_the_arguments(optimizer, warmup):
    args = argparse.Namespace(warmup=warmup)
    return LambdaLR(optimizer, lambda step: min(1, step / args.warmup))


# Each takes an optimizer and the number of processes.
CORRECTED = {
    "both counts": lambda o, n: linear(o, 3 * n, STEPS * n),
    "the warm-up alone": lambda o, n: linear(o, n * 3, STEPS),
    "no warm-up": lambda o, n: get_scheduler("cosine", o, 0 * n, STEPS * n),
    "a difference": lambda o, n: CosineAnnealingLR(o, STEPS * n - 2 * n),
    "a quotient": lambda o, n: LinearLR(o, total_iters=math.ceil(15 * n // 3)),
    "round": lambda o, n: linear(o, math.trunc(3 * n), round(STEPS * n)),
    "two schedulers": lambda o, n: with_a_warm_up(o, 3 * n, STEPS * n),
    "a list": lambda o, n: MultiStepLR(o, [2 * n, 5 * n]),
    "one cycle": lambda o, n: OneCycleLR(o, 0.1, epochs=2, steps_per_epoch=6 * n),
    "an own class": lambda o, n: OwnWarmup(o, argparse.Namespace(warmup=4 * n)),
}
STOPPED = {
    "a share of the total": lambda o, n: linear(o, int(0.2 * STEPS * n), STEPS * n),
    "a tenth of the total": lambda o, n: linear(o, STEPS * n // 10, STEPS * n),
    "a warm-up of its own": lambda o, n: with_a_warm_up(o, int(0.2 * STEPS * n), STEPS * n),
    "int": lambda o, n: linear(o, 0, int(STEPS * n)),
    "a float total": lambda o, n: linear(o, 3 * n, float(STEPS) * n),
    "a NumPy total": lambda o, n: linear(o, 3 * n, np.int64(STEPS) * n),
    "a share for the decay": lambda o, n: get_wsd_schedule(o, 2 * n, int(0.3 * STEPS * n), STEPS * n),
    "a loader's length": lambda o, n: linear(o, 2 * n, math.ceil(STEPS / n) * n),
    "a closure": lambda o, n: in_a_closure(o, 3 * n),
    "an attribute": lambda o, n: in_the_arguments(o, 3 * n),
}
# Each takes an optimizer, the number of processes and the ParallelismConfig.
LEFT_ALONE = {
    "data_parallel_size": lambda o, n, sizes: linear(o, 3 * sizes.data_parallel_size, STEPS * sizes.data_parallel_size),
    "divided by cp": lambda o, n, sizes: linear(o, 3 * (n // sizes.cp_size), STEPS * n // sizes.cp_size),
    "divided by cp and more": lambda o, n, sizes: linear(o, int(3 * n / 2), 3 * STEPS * n // (3 * sizes.cp_size)),
    "a closure": lambda o, n, sizes: in_a_closure(o, 3 * n // sizes.cp_size),
}


def rates(make, *counts, prepare=lambda *objects: objects):
    """The learning rate of each step, and the warnings."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        optimizer, schedule = prepare(optimizer, make(optimizer, *counts))
    seen = []
    for _ in range(STEPS):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen, " ".join(str(each.message) for each in said)


def check_schedules(folder):
    accelerator = make_accelerator("ddp", 2)
    accelerator.prepare(tiny_model())  # or no optimizer may step
    sizes = accelerator.parallelism_config
    readers = accelerator, accelerator.state, PartialState()
    for place, (name, make) in enumerate(CORRECTED.items()):
        begin_set_up(2)  # each case is a script of its own
        seen, said = rates(make, readers[place % 3].num_processes, prepare=accelerator.prepare)
        assert seen == rates(make, 1)[0], name
        assert ("ringspan has changed" in said) == accelerator.is_main_process and "advances by" not in said, name

    for name, make in STOPPED.items():
        begin_set_up(2)
        with pytest.raises(UnsupportedError, match=r"write accelerator\.parallelism_config\.data_parallel_size"):
            rates(make, accelerator.num_processes)
        begin_set_up(2)
        assert rates(make, sizes.data_parallel_size, prepare=accelerator.prepare)[0] == rates(make, 1)[0], name

    for name, make in LEFT_ALONE.items():
        begin_set_up(2)
        logged = f"{5 * accelerator.num_processes} rows at {0.1 * accelerator.num_processes}"
        seen, said = rates(make, accelerator.num_processes, sizes, prepare=accelerator.prepare)
        expected = rates(in_a_closure, 3) if name == "a closure" else rates(linear, 3, STEPS)
        assert (seen, logged) == (expected[0], "10 rows at 0.2") and "has changed" not in said, name

    check_a_count_is_stored_as_an_int(accelerator)


def check_a_count_is_stored_as_an_int(accelerator):
    settings, file = {"ranks": accelerator.num_processes, "rows": 4 * accelerator.num_processes}, io.BytesIO()
    torch.save(settings, file)
    file.seek(0)
    texts = json.dumps(settings), yaml.safe_dump(settings), yaml.dump(settings), OmegaConf.to_yaml(settings)
    for stored in torch.load(file), *map(yaml.safe_load, texts):
        assert stored == {"ranks": 2, "rows": 8} and type(stored["rows"]) is int
    config = OmegaConf.create()
    config.rows = settings["rows"]
    assert (config.rows, type(config.rows)) == (8, int)
    assert [0] * settings["ranks"] == (torch.zeros(2) / settings["ranks"]).tolist()

    model = accelerator.prepare(tiny_model())
    accelerator.backward(model(**plain_batch()).loss * accelerator.num_processes)
    assert type(accelerator.num_processes) is type(settings["rows"] + 1) is int


def test_a_schedule_is_that_of_one_process_or_the_script_is_stopped(job):
    job(2, check_schedules)


def train_with_a_schedule(folder, backend, cp, resume=False):
    """Six steps of four rows, and the same from a checkpoint after the second. The learning rates and the weights."""
    in_config = backend == "config"
    if backend in ("config", "callable"):
        counts = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        config = auto_config(2, cp, optimizer={"type": "Adam", "params": {"lr": "auto", "torch_adam": True}})
        config |= {"scheduler": {"type": "WarmupDecayLR", "params": counts}} if in_config else {}
        if cp > 1:
            ringspan.enable()
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    else:
        accelerator = make_accelerator(backend, cp) if cp > 1 else Accelerator(cpu=True)
    model, loader = (
        tiny_model(),
        DataLoader(samples(24, length=20), 4 * cp // dist.get_world_size(), collate_fn=collate),
    )
    warmup, total = 3 * accelerator.num_processes, 6 * accelerator.num_processes
    if backend in ("config", "callable"):
        optimizer = DummyOptim(model.parameters(), lr=1e-3)
        make = None if in_config else lambda optimizer: linear(optimizer, warmup, total)
        schedule = DummyScheduler(optimizer, total, warmup, lr_scheduler_callable=make)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = CosineAnnealingLR(optimizer, total)  # its state holds the count
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if resume:
        accelerator.load_state(folder)
    seen = []
    for batch in accelerator.skip_first_batches(loader, 2 * resume):
        seen.append(optimizer.param_groups[0]["lr"])
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if len(seen) == 2 and not resume:
            accelerator.save_state(folder)
    return seen, weights(model)


@pytest.mark.parametrize(
    ("world", "backend"), [slow(4, "ddp"), slow(2, "fsdp"), slow(2, "zero2"), slow(2, "config"), slow(2, "callable")]
)
def test_a_run_and_its_resume_equal_the_job_without_cp(job, tmp_path, world, backend):
    plain = "ddp" if backend in ("fsdp", "zero2") else backend
    expected_rates, expected_weights = job(world // 2, train_with_a_schedule, plain, 1)
    assert len(set(expected_rates)) > 3
    for resume in False, True:
        seen, trained = job(world, train_with_a_schedule, backend, 2, resume, folder=tmp_path)
        assert seen == pytest.approx(expected_rates[2 * resume :])
        if backend not in ("config", "callable"):  # Adam magnifies rounding
            assert_same(trained, expected_weights)
