"""The ring over real process groups, and the checker that holds those runs to NCCL's rules."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan import Layout, RingError, ring_attention
from ringspan.comm.in_process import play_ring
from ringspan.kernels.cpu import CpuKernel
from tests.support import nccl_rules
from tests.support.dense import assert_equal, dense, random_inputs

DOCS = [37, 2, 22]


def local_inputs(layout, rank, **shape):
    inputs = random_inputs(sum(layout.doc_lengths), **shape)
    return [layout.shard(x, rank, 1).transpose(1, 2).requires_grad_() for x in inputs]


def check_on_group(members, mask, options):
    group = dist.new_group(members)
    if dist.get_rank() in members:
        layout = Layout.zigzag(DOCS, len(members))
        *leaves, grad = local_inputs(layout, dist.get_rank(group))
        out = ring_attention(*leaves, layout, group, **mask, **options)
        results = out.detach(), *torch.autograd.grad(out, leaves, grad)
        whole = [layout.unshard(x, group, 2).transpose(1, 2) for x in results]
        assert_equal(whole, dense(random_inputs(sum(DOCS)), DOCS, **mask))


@pytest.mark.parametrize("route", ["direct", "neighbour"])
@pytest.mark.parametrize(
    ("members", "mask", "degree"),
    [([1, 3], {}, 1), ([0, 2, 3], {"causal": False}, 1), ([0, 1, 2, 3], {"window": 3}, 1), ([0, 1, 2, 3], {}, 2)],
)
def test_any_process_group(ranks, members, mask, degree, route):
    ranks(4, check_on_group, members, mask, {"route": route, "head_parallel": degree})


def check_bad_arguments():
    rank = dist.get_rank()
    q, k, v, _ = local_inputs(Layout.zigzag([16], 2), rank)
    cases = [
        ((q[:, :, : 8 - rank], k, v), {}, "whether their arguments are valid"),
        ((q, k.float(), v), {}, "one floating dtype"),
        ((q[:, :3], k, v), {}, "must divide"),
        ((q[0], k, v), {}, r"must be \[batch"),
        ((q, k, v), {"window": 0}, "window must"),
        ((q, k, v), {"window": 2 + rank}, "differ in the mask.s arguments"),
        ((q, k, v), {"rout": "direct"}, "Write 'route'"),
        ((q, k, v), {"kernel": "flash"}, "No kernel named 'flash'"),
    ]
    for tensors, keywords, message in cases:
        with pytest.raises((ValueError, RingError), match=message):
            ring_attention(*tensors, Layout.zigzag([16], 2), None, **keywords)
    with pytest.raises(RingError, match="differ in their layouts"):
        ring_attention(q, k, v, (Layout.zigzag, Layout.contiguous)[rank]([16], 2), None)
    with pytest.raises(ValueError, match="cp=4, but the group has 2"):
        ring_attention(q, k, v, Layout.zigzag([32], 4), None)
    with pytest.raises(ValueError, match="3 does not divide the world size, 2"):
        ringspan.init_mesh(cp=3)


def test_bad_arguments_stop_every_rank(ranks):
    ranks(2, check_bad_arguments)


def mesh_facts():
    mesh = ringspan.init_mesh(cp=dist.get_world_size())
    return mesh.mesh_dim_names, mesh.shape, mesh.get_group("cp").group_name == dist.group.WORLD.group_name


def test_the_ring_has_a_group_of_its_own(ranks):
    assert ranks(2, mesh_facts) == [(("pp", "dp", "cp", "tp"), (1, 1, 2, 1), False)] * 2


def skip_a_step():
    group, layout = dist.new_group(timeout=timedelta(seconds=2)), Layout.zigzag([16], 2)
    if dist.get_rank() == 1:
        return time.sleep(3)
    with pytest.raises(RingError, match="Rank 0 got no answer from rank 1"):
        ring_attention(*local_inputs(layout, 0)[:3], layout, group)


def test_a_missing_rank_is_named_and_the_checker_sees_it(ranks):
    with pytest.raises(AssertionError, match="skipped the first operation"):
        ranks(2, skip_a_step)


def watch(cp, route, monkeypatch):
    """Rank 0's number of different buffers, and of batches in flight: at each post, and at each kernel call."""
    layout, buffers, flying, at_posts, at_calls, threads = Layout.zigzag([8 * cp], cp), [], [], [], [], []

    def play(transport):
        *leaves, grad = local_inputs(layout, transport.rank)
        if transport.rank == 0:
            threads.append(threading.get_ident())
            exchange = transport.exchange

            def counted(sends, receives):
                wait = exchange(sends, receives)
                if messages := [x for _, x in (*sends, *receives) if x.ndim == 4]:
                    buffers.extend(messages)  # kept alive, so that no address is given out twice
                    flying.append(wait)
                    at_posts.append(len(flying))
                return lambda: (wait(), messages and flying.remove(wait))

            transport.exchange = counted
        ring_attention(*leaves, layout, transport, route=route).backward(grad)

    def noting(method):
        def noted(*args):
            if threading.get_ident() in threads:
                at_calls.append(len(flying))
            return method(*args)

        return noted

    with monkeypatch.context() as patch:
        for name in "forward", "backward":
            patch.setattr(CpuKernel, name, noting(getattr(CpuKernel, name)))
        play_ring(cp, play)
    return len({x.untyped_storage().data_ptr() for x in buffers}), at_posts, at_calls


@pytest.mark.parametrize("route", ["direct", "neighbour"])
def test_transfers_overlap_compute_in_one_batch_a_round_and_a_fixed_pool(route, monkeypatch):
    buffers, at_posts, at_calls = watch(5, route, monkeypatch)
    assert at_calls.count(0) == 1  # the forward's last block has nothing left to fetch
    assert sum(count > 1 for count in at_posts) <= 2  # only the second fetch of each direction leaves early
    assert watch(16, route, monkeypatch)[0] == buffers


def send(peer, size=4):
    return True, peer, size, torch.float32


def receive(peer, size=4):
    return False, peer, size, torch.float32


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ([[receive(1)], [send(1)]], [[receive(0)], [send(0)]], "would hang"),
        ([[send(1)], "all_reduce"], ["all_reduce", [receive(0)]], "would hang"),
        ([[send(1, 4)]], [[receive(0, 5)]], "expects"),
        ([[send(1, 4), send(1, 5)]], [[receive(0, 5), receive(0, 4)]], "expects"),
    ],
)
def test_the_checker_catches_what_gloo_forgives(first, second, fault):
    with pytest.raises(AssertionError, match=fault):
        nccl_rules.replay([[("ring", (0, 1), operation) for operation in log] for log in (first, second)])
