"""On the Accelerator, a ring is one process. What belongs to a rank still goes by ranks."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState, ProfileKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import (
    DummyOptim,
    DummyScheduler,
    broadcast,
    broadcast_object_list,
    gather_object,
    reduce,
    set_seed,
)
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.utils.data import DataLoader
from transformers import get_scheduler

import ringspan
from tests.integrations.common import auto_config, collate, samples, weights
from tests.integrations.test_accelerate import make_accelerator
from tests.support.breadth import slow
from tests.support.models import assert_same, tiny_model


def linear(optimizer, warmup, total):
    return get_scheduler("linear", optimizer, warmup, total)


def rates(accelerator, make):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    optimizer, schedule = accelerator.prepare(optimizer, make(optimizer))
    return [(optimizer.step(), schedule.step(), schedule.get_last_lr()) for _ in range(10)]


def what_a_script_sees(folder, cp):
    accelerator = make_accelerator("ddp", cp) if cp > 1 else Accelerator(cpu=True)
    accelerator.prepare(tiny_model())  # or no optimizer may step
    mine, seen = torch.tensor([1.0 + dist.get_rank() // cp]), {}
    size = accelerator.parallelism_config.cp_size if cp > 1 else 1
    for name, holder in enumerate([accelerator, accelerator.state, AcceleratorState(), PartialState()]):
        assert type(holder.num_processes) is type(holder.process_index) is int
        with holder.split_between_processes(list("abcde")) as part:
            seen[name] = holder.num_processes, gather_object([(holder.process_index, part)])
    seen["gather"] = accelerator.gather(mine).tolist()
    seen["reduce"] = [(accelerator.reduce(mine, how).item(), reduce(mine, how).item()) for how in ("sum", "mean")]
    seen["broadcast"] = broadcast(mine.clone(), 1).item(), broadcast_object_list([mine.item()], from_process=1)
    set_seed(7, device_specific=True)
    seen["draws"] = accelerator.gather(torch.rand(1)).tolist()
    seen["schedules"] = [
        rates(accelerator, make)
        for make in (
            lambda o: linear(o, int(0.5 * accelerator.num_processes), 48 * accelerator.num_processes // 4),
            lambda o: linear(o, 0, 160 // (4 * PartialState().num_processes)),
            lambda o: linear(o, 2, 12 * accelerator.num_processes // size),
            lambda o: LambdaLR(o, lambda step: min(1, step / (3 * accelerator.state.num_processes))),
        )
    ]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, seen)
    assert all(each == seen for each in everyone)
    check_what_goes_by_ranks(accelerator, folder)
    return seen


def check_what_goes_by_ranks(accelerator, folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    assert (accelerator.is_main_process, accelerator.is_last_process) == (rank == 0, rank == ranks - 1)
    assert accelerator.local_process_index == rank
    for process, first_rank in enumerate([0, ranks // 2]):
        assert accelerator.on_process(process_index=process)(lambda: True)() == (rank == first_rank or None)
    if rank == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger()
    with accelerator.profile(ProfileKwargs(output_trace_dir=str(folder / "traces"))):
        assert accelerator.num_processes == 2
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    assert len(list(folder.glob("random_states_*"))) == len(list(folder.glob("traces/*"))) == ranks


def test_a_script_sees_the_job_without_cp(job):
    assert job(4, what_a_script_sees, 2) == job(2, what_a_script_sees, 1)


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
