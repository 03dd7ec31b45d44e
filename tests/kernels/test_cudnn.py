"""cuDNN builds a graph for each shape: a job of random lengths must need few, and a fixed length gets its own."""

import random

import pytest
import torch

from benchmarks import graphs
from ringspan import Layout, ring_attention
from ringspan.kernels import cudnn
from ringspan.kernels.base import TileCall
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from tests.support.breadth import slow
from tests.support.dense import dense, errors, random_inputs, ring


@pytest.fixture(autouse=True)
def new_job(pretend_gpu, monkeypatch):
    pretend_gpu(9)
    monkeypatch.setattr(cudnn, "_history", cudnn.LengthHistory())


@pytest.mark.parametrize(("tokens", "cp", "causal"), [(1411, 2, True), slow(1411, 2, False), slow(2801, 4, True)])
def test_a_new_length_is_exact_in_squares(tokens, cp, causal, monkeypatch):
    monkeypatch.setattr(cudnn, "_SQUARES", (256, 128))
    shapes, forward = set(), cudnn.CudnnKernel.forward

    def noting(self, call, q, k, *rest):
        if isinstance(call, TileCall) and self is cudnn._IN_SQUARES:
            shapes.add((q.shape[1], k.shape[1]))
        return forward(self, call, q, k, *rest)

    monkeypatch.setattr(cudnn.CudnnKernel, "forward", noting)
    inputs = random_inputs(tokens, heads=1, kv_heads=1, dtype=torch.float16)
    results = ring(inputs, Layout.zigzag([tokens], cp), causal=causal)
    assert errors(results, dense(inputs, [tokens], causal=causal)).max() < torch.finfo(torch.float16).eps
    assert shapes == {(256, 256), (128, 128)}


@pytest.mark.parametrize("seed", range(5))
def test_the_squares_and_edges_add_up_to_the_plan(seed):
    draw = random.Random(seed)
    tokens, cp = draw.randint(1000, 400_000), draw.choice([1, 2, 3, 8])
    plan = make_plan(Layout.zigzag([tokens], cp), Mask.documents([tokens], seed % 2 == 0), draw.randrange(cp))
    for tile in (tile for tiles in plan.all_tiles for tile in tiles):
        assert sum(part.work for part, _ in cudnn._IN_SQUARES._parts(tile)) == tile.work


@pytest.mark.parametrize(("steps", "cp"), [(6, 2), slow(200, 2), slow(200, 8)])
def test_random_lengths_share_their_graphs(steps, cp):
    lengths = random.Random(1).sample(range(4000, 50_000 * cp), steps)
    found = graphs.count(lengths, cp)
    assert found.graphs <= 8 and found.share > 0.6


def test_a_fixed_length_has_graphs_of_its_own_from_the_first_step():
    assert graphs.count([6144] * 2, 2) == graphs.count([6144] * 2, 2, "cudnn")


def test_each_stage_of_a_curriculum_gets_graphs_and_keeps_them():
    history = cudnn.LengthHistory()
    stages = [[history.recurs(length) for _ in range(40)] for length in (4096, 10_000, 65536)]
    assert [stage.index(True) for stage in stages] == [0, 15, 15]
    assert not any(map(history.recurs, range(1000, 1100)))
    assert history.recurs(10_000) and history.recurs(4096)


def test_the_layers_of_one_batch_count_once():
    """Or the kernel would change within a batch, and a recompute would round otherwise than its forward."""
    layout, transport = Layout.zigzag([3001], 2), graphs.NoLink(0, 2)
    q = torch.empty(1, 2, layout.counts[0], 64, dtype=torch.bfloat16, device="meta")
    with graphs.Shapes() as shapes:
        for _ in range(20):
            ring_attention(q, q, q, layout, transport)
    assert not shapes.seen
