"""A job in which a rank goes missing ends, and a long one does not grow."""

import gc
import random
import re
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan import RingError
from ringspan.attention import tickets
from ringspan.kernels.cpu import CpuKernel
from tests.support.breadth import slow
from tests.support.files import free_port, run_python
from tests.support.models import packed_batch, plain_batch, step, tiny_model

TIMEOUT = 3


def lose_rank_one(fault):
    mesh, batch = ringspan.init_mesh(cp=2), plain_batch()
    step(ringspan.parallelize(tiny_model(), mesh, None), batch)  # so that no slow import eats into the timeout
    dist.barrier()
    model = ringspan.parallelize(tiny_model(), mesh, None, timeout=TIMEOUT)
    dist.group.WORLD.set_timeout(timedelta(minutes=3))  # for the test's own closing barrier
    if dist.get_rank() == 0:
        with pytest.raises(RingError) as caught:
            step(model, batch)
        return str(caught.value)
    if fault == "raises":
        CpuKernel.backward = None
        with pytest.raises(TypeError):
            step(model, batch)
    return time.sleep(2 * TIMEOUT)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "moment"), [("skips", "to start a step"), ("raises", "in the middle of the ring")])
def test_a_rank_that_stops_answering_is_named(fresh_ranks, fault, moment):
    message, _ = fresh_ranks(2, lose_rank_one, fault, nccl_safe=False)
    assert f"Rank 0 got no answer from rank 1 {moment}" in message


KILLED = """
import os, signal, time
import torch, ringspan
from ringspan.kernels.cpu import CpuKernel

mesh = ringspan.init_mesh(cp=2)
print(f"pid={os.getpid()};", flush=True)
if mesh.get_rank() == 1:
    CpuKernel.backward = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
else:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must notice by itself, before the launcher tells it
q = torch.randn(1, 2, 8, 8, requires_grad=True)
ringspan.ring_attention(q, q, q, ringspan.Layout.zigzag([16], 2), mesh.get_group("cp")).sum().backward()
"""


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_leaves_no_process(tmp_path):
    (tmp_path / "killed.py").write_text(KILLED)
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    code, output = run_python(*launcher, f"--master-port={free_port()}", tmp_path / "killed.py")
    assert code != 0
    assert "Rank 0 got no answer from rank 1" in output
    assert [psutil.pid_exists(int(pid)) for pid in re.findall(r"pid=(\d+);", output)] == [False, False]


LEAVING_AT_ONCE = """
import sys, torch, ringspan

group = ringspan.init_mesh().get_group("cp")
q = torch.ones(1, 1, 2, 8)
ringspan.ring_attention(q, q, q, ringspan.Layout.zigzag([2], 1), group)
sys.setswitchinterval(100)  # gloo's thread cannot take the interpreter's lock by force
torch.distributed.all_reduce(torch.ones(2**22), async_op=True)
"""


@pytest.mark.slow
def test_a_script_that_ends_on_a_collective_exits_cleanly():
    assert run_python("-c", LEAVING_AT_ONCE) == (0, "")


def train_on_new_packings(steps):
    """What is alive after a fifth of the steps and at the end, with the cycle collector off."""
    model = tiny_model()
    model.gradient_checkpointing_enable()
    ringspan.parallelize(model, ringspan.init_mesh(cp=2), "ddp")
    rng, alive = random.Random(0), []
    gc.collect()
    gc.disable()
    for number in range(1, steps + 1):
        step(model, packed_batch([rng.randint(2, 60) for _ in range(rng.randint(1, 6))], number))
        if number in (steps // 5, steps):
            time.sleep(0.5)  # gloo's thread lets go of a collective's tensors only after it has reported it done
            tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
            alive.append((tensors, len(tickets._held), psutil.Process().memory_info().rss))
    return alive


@pytest.mark.parametrize("steps", [slow(40), slow(500)])
def test_memory_and_caches_stay_flat(fresh_ranks, steps):
    for early, late in fresh_ranks(2, train_on_new_packings, steps):
        assert late[:2] == early[:2]
        assert late[2] < 1.05 * early[2]
