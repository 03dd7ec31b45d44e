"""Who is named when a step stalls. tests/comm/test_timeouts.py has the stalls at every place in a loop."""

import io
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan.comm import stalls, timeouts
from ringspan.comm.stalls import RankProgress, verdict
from tests.support.breadth import slow
from tests.support.models import plain_batch, tiny_model


def report(messages=None, is_waiting=False, **collectives):
    """By default as on NCCL, where a host that has run ahead is blocked in no wait that ringspan knows."""
    return RankProgress(
        is_waiting, messages or {}, {f"{name} 0": (0, count) for name, count in collectives.items()}, "load"
    )


def test_the_end_of_a_chain_of_waits_is_named():
    """0 waits for a block from 1, which waits in FSDP for 2. On gloo, torch counts the ring's messages too."""
    reports = {0: report({"ring 1 0": 4}, ring=4), 1: report({"ring 1 0": 3}, ring=9, fsdp=8), 2: report(fsdp=7)}
    assert verdict(reports, 3) == "Rank 2 did not arrive. Rank 2 is in load."


def test_several_ranks_and_silent_ones_are_named_and_idle_ones_are_not():
    assert verdict({0: report(dp=7), 1: report(dp=8), 2: report(dp=7)}, 3).startswith("Ranks 0, 2 did not arrive")
    assert verdict({0: report(dp=8), 2: report(dp=8)}, 3).startswith("Rank 1 did not arrive, and sent no word")
    assert verdict({0: report(dp=8), 1: report(dp=8, is_waiting=True)}, 2).startswith("Rank 0 did not arrive")
    assert verdict({0: report(dp=8), 1: report(dp=8)}, 2) == ""


def stall_and_recover(sizes, place, stalled):
    """The groups are patient, so the name comes with no error to help it, as it must on NCCL."""
    sys.stderr, armed = io.StringIO(), False

    def hang_until_named(here):
        nonlocal armed
        if armed and here == place and dist.get_rank() == stalled:
            armed = False
            for _ in range(600):
                if stalls.here.verdict:
                    break
                threading.Event().wait(0.1)  # inside Python's own modules, like a loader that waits for a worker
            time.sleep(0.5)  # for the others to print theirs

    model = tiny_model()
    model.model.layers[-1].mlp.register_full_backward_hook(ringspan.declare(lambda *_: hang_until_named("backward")))
    pipe = ringspan.pipeline(model, ringspan.init_mesh(**sizes))
    pipe.step(plain_batch(2))
    dist.barrier()
    armed, timeouts._job().chosen = True, 2
    hang_until_named("loader")
    pipe.step(plain_batch(2))
    hang_until_named("own collective")
    dist.all_reduce(torch.ones(1))
    printed, sys.stderr = sys.stderr.getvalue(), sys.__stderr__
    return printed


@pytest.mark.parametrize(
    "world, sizes, place, stalled",
    [
        (2, {}, "loader", 1),
        slow(2, {"cp": 2}, "own collective", 0),
        slow(4, {"cp": 2}, "backward", 2),
        slow(4, {"cp": 4}, "loader", 3),
        slow(4, {"tp": 2}, "backward", 1),
        slow(4, {"pp": 2, "cp": 2}, "backward", 3),
        slow(4, {"pp": 2}, "loader", 0),
    ],
    ids=str,
)
def test_the_name_is_printed_before_the_timeout(ranks, world, sizes, place, stalled):
    for printed in ranks(world, stall_and_recover, sizes, place, stalled):
        assert f"Rank {stalled} did not arrive. Rank {stalled} is in hang_until_named" in printed
