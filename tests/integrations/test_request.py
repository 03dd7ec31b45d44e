"""A ring that was asked for and never starts stops the job at its first optimizer step, and no other job stops."""

import gc
import json
import multiprocessing
import os
import sys

import deepspeed
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

import ringspan
from ringspan_patches.integrations.enable import undo
from tests.integrations.common import zero_config
from tests.support.models import tiny_model

BY_THE_LAUNCHER = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "2"}


def steps(model=None):
    """Whether an optimizer may change the model. If not, it must have been stopped before it did."""
    weight = next((model or nn.Linear(2, 2)).parameters())
    before, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    try:
        torch.optim.SGD([weight], lr=1).step()
    except ringspan.UnsupportedError as error:
        assert "no model is on one" in str(error) and torch.equal(weight, before)
        return False
    assert not torch.equal(weight, before)
    return True


def steps_in_a_child(model=None):
    def exit_with_the_answer():
        os._exit(7 if steps(model) else 8)

    child = multiprocessing.get_context("fork").Process(target=exit_with_the_answer)
    child.start()
    child.join()
    return {7: True, 8: False}[child.exitcode]


def launched_with(variables, arguments=()):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
        ringspan.enable()
        outcome = steps()
    undo()
    return outcome


def check_launches(folder):
    on, off, data, broken = (folder / f"{name}.json" for name in ("on", "off", "data", "broken"))
    for file, content in (on, zero_config(2, cp=2)), (off, {"context_parallel": 1}), (data, ["context_parallel"]):
        file.write_text(json.dumps(content))
    broken.write_text("{")
    assert not launched_with(BY_THE_LAUNCHER)
    assert not launched_with({"PARALLELISM_CONFIG_CP_SIZE": 2})  # accelerate ignores it without its switch
    assert not launched_with({"ACCELERATE_DEEPSPEED_CONFIG_FILE": on})
    assert not launched_with({}, ["--deepspeed", on])
    assert not launched_with({}, [f"--config={on}"])
    assert launched_with({})
    assert launched_with(BY_THE_LAUNCHER | {"PARALLELISM_CONFIG_CP_SIZE": 1})
    assert launched_with(BY_THE_LAUNCHER | {"ACCELERATE_USE_PARALLELISM_CONFIG": "false"})
    assert launched_with({}, [off, data, broken, folder / "missing.json", "x" * 5000 + ".json"])


def test_a_loop_without_accelerate_is_stopped_only_if_its_launch_has_a_size(job):
    job(1, check_launches)


def check_sizes_in_code(folder):
    for ask in (
        lambda: deepspeed.DeepSpeedConfig(zero_config(3, cp=2, train_batch_size=1)),
        lambda: TrainingArguments(folder, use_cpu=True, parallelism_config=ParallelismConfig(cp_size=2)),
    ):
        ringspan.enable()
        assert steps()
        ask()
        assert not steps()
        undo()
        gc.collect()  # or `enable` would find the config, and say that it came too late


def test_a_config_that_reaches_no_trainer_is_noticed(job):
    job(2, check_sizes_in_code)


def check_preparing(folder):
    ringspan.enable()
    accelerator, model = Accelerator(parallelism_config=ParallelismConfig(cp_size=2)), tiny_model()
    accelerator.prepare(DataLoader(range(8)))
    assert not steps(model) and not steps(model)  # catching the error once does not settle it
    assert steps(accelerator.prepare(model))
    assert steps() and steps(tiny_model()) and steps_in_a_child(tiny_model())  # side models


def test_an_accelerator_must_prepare_a_model_first(job):
    job(2, check_preparing)


def check_parallelize(folder):
    os.environ.update(BY_THE_LAUNCHER)
    ringspan.enable()
    assert steps(ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2), "ddp"))


def test_parallelize_serves_as_the_ring(job):
    job(2, check_parallelize)


def check_helper_processes(folder):
    os.environ.update(BY_THE_LAUNCHER)
    ringspan.enable()
    assert list(DataLoader([0], collate_fn=lambda _: steps(), num_workers=1, multiprocessing_context="fork")) == [True]
    assert not steps_in_a_child()  # it is a rank
    torch.distributed.destroy_process_group()
    model = tiny_model()
    assert steps_in_a_child() and not steps_in_a_child(model)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def test_helper_processes_may_step_before_the_ring_starts(job):
    job(1, check_helper_processes)
