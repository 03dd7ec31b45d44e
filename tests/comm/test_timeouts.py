"""One rank stalls, at any place in a training loop, and the others stop after the timeout. Long work does not."""

import os
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import ringspan
from ringspan import training
from ringspan.comm import timeouts
from ringspan.files import manifest
from ringspan_patches.parallel import parallelize
from tests.parallel.training import packed_rows
from tests.support.breadth import slow
from tests.support.files import free_port
from tests.support.models import tiny_model

PATIENT = 120  # seconds, for the steps before the stall


def timeout_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def leave_the_start_to_ringspan(port):
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def timeouts_of_all_groups(port, given_to):
    if port:
        leave_the_start_to_ringspan(port)
    given = {given_to: {"timeout": 77}}
    mesh = ringspan.init_mesh(pp=2, **given.get("init_mesh", {}))
    ringspan.pipeline(tiny_model(), mesh, **given.get("pipeline", {})).step(packed_rows(2, 0))
    others = [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]
    patient = {timeout_of(group) for group in others if group is timeouts.patient_group()}
    rest = {timeout_of(group) for group in others if group is not timeouts.patient_group()}
    return timeout_of(dist.group.WORLD), patient, rest


@pytest.mark.parametrize(
    "ringspan_starts, given_to, expected",
    [
        (False, "init_mesh", (200, set(), {77})),
        (True, "pipeline", (77, {1800}, {77})),
        slow(True, None, (1800, {1800}, {600})),
    ],
)
def test_every_group_that_ringspan_makes_has_the_timeout(ranks, ringspan_starts, given_to, expected):
    port = free_port() if ringspan_starts else None
    assert ranks(2, timeouts_of_all_groups, port, given_to, nccl_safe=False) == [expected] * 2


@pytest.mark.parametrize("timeout", [0, 2.5, "20", True])
def test_a_bad_timeout_is_refused_before_anything_starts(timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        ringspan.init_mesh(timeout=timeout)
    assert not dist.is_initialized()


def stall(folder, sizes, options, place, stalled, timeout):
    """The stalled rank stays alive until all others have given up, so that no closed socket helps them."""
    kind = "mixtral" if "expert_parallel" in options else "llama"
    mesh, batch = ringspan.init_mesh(**sizes, timeout=PATIENT), packed_rows(2, 0)
    ringspan.pipeline(tiny_model(kind), mesh, **options).step(batch)  # so that no slow import eats into the timeout
    pipe = ringspan.pipeline(tiny_model(kind), mesh, timeout=timeout, **options)
    checkpoints, progress = training.Checkpoints(folder / "run", pipe), training.Progress(1)

    def reach(here):
        if here == place and dist.get_rank() == stalled:
            while len(list(folder.glob("*.stopped"))) < dist.get_world_size() - 1:
                time.sleep(0.1)
            raise SystemExit("all others have stopped")

    layer = next(module for name, module in pipe.model.named_modules() if name.endswith("self_attn"))
    layer.register_forward_hook(ringspan.declare(lambda *_: reach("forward") if torch.is_grad_enabled() else None))
    layer.o_proj.register_full_backward_hook(ringspan.declare(lambda *_: reach("backward")))
    try:
        with training.Preemption() as preemption:
            reach("step")
            loss = pipe.step(batch)
            reach("clip")
            training.clip_grad_norm(pipe, 1.0)
            reach("finite")
            training.require_finite(pipe, 1)
            reach("progress")
            progress.step(1, loss, 1)
            reach("preemption")
            preemption.requested()
            reach("save")
            checkpoints.save(1, background=True)
            reach("wait")
            checkpoints.wait()
    except RuntimeError as error:
        (folder / "message").write_text("".join(traceback.format_exception_only(error)))
        (folder / f"{dist.get_rank()}.stopped").touch()
        time.sleep(PATIENT)


PLACES = "step", "forward", "backward", "clip", "finite", "progress", "preemption", "save", "wait"
STALLS = [
    *(slow(2, {"pp": 2}, {}, place, number % 2) for number, place in enumerate(PLACES)),
    (2, {"pp": 2}, {}, "backward", 1),
    slow(4, {"pp": 2, "cp": 2}, {}, "forward", 3),
    slow(4, {"pp": 2, "tp": 2}, {}, "backward", 0),
    slow(4, {"pp": 2}, {}, "backward", 2),
    slow(4, {"cp": 4}, {"head_parallel": 2}, "forward", 1),
    slow(4, {"cp": 2}, {"replicas": 2}, "backward", 1),
    slow(2, {}, {"expert_parallel": 2}, "forward", 1),
]


@pytest.mark.slow
@pytest.mark.parametrize("world, sizes, options, place, stalled", STALLS, ids=str)
def test_all_stop_when_one_stalls(fresh_ranks, tmp_path, world, sizes, options, place, stalled):
    """A wait that the timeout does not reach would outlast the fixture's patience."""
    with pytest.raises(AssertionError, match="all others have stopped"):
        fresh_ranks(world, stall, tmp_path, sizes, options, place, stalled, 2 * world, timeout=PATIENT - 10)
    assert f"Rank {stalled} did not arrive" in (message := (tmp_path / "message").read_text())
    if world == 2 and not options:
        assert message.startswith("ringspan.errors.RingError") and "`timeout`" in message


def be_slow_at_long_work(folder, port):
    def late(function):
        return lambda *args, **kwargs: (time.sleep(3 * dist.get_rank()), function(*args, **kwargs))[1]

    leave_the_start_to_ringspan(port)
    mesh = ringspan.init_mesh(pp=2, timeout=2)
    config = late(tiny_model)().config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    with mock.patch.object(parallelize, "materialize", late(parallelize.materialize)):
        pipe = ringspan.pipeline(model, mesh)
    checkpoints = training.Checkpoints(folder, pipe)
    checkpoints.save(1)
    with mock.patch.object(manifest, "verify", late(manifest.verify)):
        return late(checkpoints.load)()


@pytest.mark.slow
def test_loading_may_take_longer_than_the_timeout(fresh_ranks, tmp_path):
    assert fresh_ranks(2, be_slow_at_long_work, tmp_path, free_port(), nccl_safe=False) == [1, 1]
