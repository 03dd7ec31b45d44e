"""The simulated device finds each kind of planted fault, and lets the right spelling pass."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests import simulated

pytestmark = pytest.mark.simulated_only


def ones():
    return torch.ones(4, device="cuda")


@pytest.mark.parametrize(
    "fault",
    [
        lambda: ones() + torch.ones(4),
        lambda: torch.cat([ones(), torch.ones(4)]),
        lambda: ones() + ones().to("cuda:1"),
        lambda: torch.ones(4)[ones() > 0],
        lambda: ones().index_select(0, torch.tensor([0])),
        lambda: ones().numpy(),
        lambda: ones().long()[None] @ ones().long()[:, None],
        lambda: torch.rand(4, device="cuda", generator=torch.Generator()),
    ],
)
def test_it_refuses_what_cuda_refuses(device, fault):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda"):
        fault()


@pytest.mark.parametrize(
    ("code", "waits"),
    [
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.tensor([0])], 1),
        (lambda x: torch.tensor([1.0], device="cuda"), 1),
        (lambda x: x.repeat_interleave(x.long()), 1),
        (lambda x: x.repeat_interleave(x.long(), output_size=4), 0),
        (lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: x.masked_fill(x > 0, 2) + torch.tensor(1.0), 0),
    ],
)
def test_it_logs_each_wait_with_its_line(device, code, waits):
    with simulated.watch() as log:
        code(ones())
    assert [wait.place for wait in log.waits] == [f"{__file__}:{code.__code__.co_firstlineno}"] * waits


@pytest.mark.parametrize("waits", [False, True])
def test_a_read_on_another_stream_races_unless_that_stream_waits(device, waits):
    x, side = ones(), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2
    torch.cuda.synchronize()
    assert len(simulated.take_races()) == (not waits)


@pytest.mark.parametrize("guard", [None, "record_stream", "a wait before the next allocation"])
def test_freed_memory_races_only_if_its_next_owner_does_not_wait(device, guard):
    x, main, side = ones(), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        x * 2
    if guard == "record_stream":
        x.record_stream(side)
    del x
    if guard == "a wait before the next allocation":  # as FSDP2 does for its gradients
        main.wait_stream(side)
    ones()
    torch.cuda.synchronize()
    assert len(simulated.take_races()) == (guard is None)


def train_with_plain_fsdp(waits):
    """FSDP2 makes gradients on a stream of its own, and `zero_grad` frees them while the optimizer may still run."""
    model = fully_shard(torch.nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    with nullcontext() if waits else mock.patch.object(torch.cuda.Stream, "wait_stream"):
        for _ in range(2):
            model(ones()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    return simulated.take_races(most=None)


def test_fsdp_s_freed_gradients_are_safe_because_its_stream_waits_before_each_reduction(device, ranks):
    assert ranks(2, train_with_plain_fsdp, waits=True) == [[], []]
    races, _ = ranks(2, train_with_plain_fsdp, waits=False)
    assert any("memory that was freed while add_ reads on stream 0" in race for race in races), races


def test_a_copy_to_pinned_memory_arrives_only_after_a_wait(device):
    with simulated.watch() as log:
        on_host, copied = ones().to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        assert on_host.isnan().all()
        ones()
        copied.synchronize()
    assert on_host.tolist() == [1] * 4
    assert [(wait.awaited, wait.launched) for wait in log.waits] == [(2, 3)]


def read_a_sum(waits):
    work = dist.all_reduce(x := ones(), async_op=True)
    if waits:
        work.wait()
    return (x * 1).tolist(), len(simulated.take_races())


@pytest.mark.parametrize("waits", [False, True])
def test_a_collective_runs_on_a_stream_of_its_own(device, ranks, waits):
    assert ranks(2, read_a_sum, waits) == [([2] * 4, not waits)] * 2


def test_random_numbers_follow_the_seed_and_the_state(device):
    torch.manual_seed(1)
    first, state, second = torch.rand(4, device="cuda"), torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.rand(4, device="cuda").equal(second) and not second.equal(first)
    torch.manual_seed(1)
    assert torch.rand(4, device="cuda").equal(first)
