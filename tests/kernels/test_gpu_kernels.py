"""The GPU kernels' call sites, run against strict stand-ins and on meta tensors."""

import random

import pytest
import torch

from ringspan import Layout, kernels, ring_attention
from ringspan.attention import executor
from ringspan.comm.in_process import play_ring
from ringspan.kernels import KERNELS, varlen
from ringspan.kernels.base import TileCall
from ringspan.kernels.cudnn import CudnnKernel
from ringspan.kernels.flash import FlashKernel
from ringspan.schedule.mask import Mask
from ringspan.schedule.pacing import make_timetable
from ringspan.schedule.plan import make_plan
from tests.attention.test_bias import worst_error
from tests.support.breadth import cases, slow
from tests.support.dense import dense, dense_on_forest, errors, random_inputs, ring
from tests.support.prefixes import forest_of, random_documents

DOCS = [137, 1, 41, 2, 89, 3, 9]
PACKAGES = ["flash2", "flash3", "flash4"]
MASKS = [{}, {"causal": False}, {"window": 20}, {"causal": False, "window": 11}]


@pytest.fixture(autouse=True)
def hopper(pretend_gpu):
    pretend_gpu(9, PACKAGES)


def assert_exact(kernel, docs, cp, shape, dtype=torch.float16, **attention):
    inputs = random_inputs(sum(docs), dtype=dtype, **shape)
    results = ring(inputs, Layout.zigzag(docs, cp), kernel=kernel, **attention)
    tolerance = 1e-6 if dtype == torch.float32 else torch.finfo(dtype).eps
    assert errors(results, dense(inputs, docs, **attention)).max() < tolerance


@pytest.mark.parametrize("kernel", ["flash", "efficient", *PACKAGES])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("docs", "cp", "shape"), [slow([96], 2, {}), (DOCS, 3, {"batch": 2, "dim": 12, "v_dim": 4})])
def test_calls_are_exact(kernel, mask, docs, cp, shape):
    assert_exact(kernel, docs, cp, shape, **mask)


@pytest.mark.parametrize(
    ("kernel", "seed"), cases(["flash", "efficient", *PACKAGES], range(6), quick=[("flash", 0), ("flash3", 1)])
)
def test_shared_prefixes_are_exact(kernel, seed):
    forest, window = forest_of(random_documents(random.Random(seed), longest=90)), [None, 20][seed % 2]
    inputs = random_inputs(sum(forest.sizes), dtype=torch.float16)
    mask = forest.mask(Mask.documents(forest.doc_lengths, window=window))
    results = ring(inputs, forest.layout(3), mask=mask, kernel=kernel)
    assert errors(results, dense_on_forest(inputs, forest, window=window)).max() < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 80))])
def test_tiles_that_share_a_call_keep_their_own_windows(seed):
    draw = random.Random(seed)
    docs = [draw.choice([1, 2, 7, 8, 9, 30, 75]) for _ in range(draw.randint(3, 12))]
    mask = {"window": draw.choice([2, 3, 8, 9, 25]), "causal": seed % 4 < 3}
    assert_exact("flash", docs, draw.randint(1, 4), {"batch": draw.randint(1, 2)}, **mask)


@pytest.mark.parametrize("kernel", ["flash", "flash2"])
def test_a_window_over_a_tile_with_more_queries_than_keys(kernel):
    """The second half of a block is such a tile."""
    assert_exact(kernel, [96], 2, {}, window=45)


def test_whole_documents_under_a_window_make_one_call_that_copies_nothing():
    docs = [5, 40, 1, 8, 9, 23]
    plan = make_plan(Layout.zigzag(docs, 1), Mask.documents(docs, window=8), 0)
    (call,) = FlashKernel().calls(plan.local, 1, torch.device("cpu"))
    assert call.queries == call.keys == slice(0, sum(docs))


@pytest.mark.parametrize("kernel", PACKAGES)
def test_the_packages_apply_a_softcap(kernel):
    assert_exact(kernel, DOCS, 2, {}, softcap=1.5, window=30, scale=0.7)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("shape", [{}, {"batch": 2, "dim": 12, "v_dim": 4}])
def test_cudnn_is_exact(causal, shape):
    assert_exact("cudnn", [512], 2, shape, causal=causal, scale=0.2)


@pytest.mark.parametrize(("tokens", "cp", "causal"), [(1111, 2, True), slow(1111, 2, False), (2200, 4, True)])
def test_cudnn_takes_the_cores_of_a_row_of_any_length(tokens, cp, causal):
    assert_exact("cudnn", [tokens], cp, {"heads": 1, "kv_heads": 1}, causal=causal)


def test_cudnn_keeps_most_of_the_work_and_few_shapes():
    shapes = set()
    for tokens in range(131001, 131070, 3):
        layout, mask = Layout.zigzag([tokens], 8), Mask.documents([tokens])
        timetable = make_timetable(make_plan(layout, mask, 3), layout, mask)
        all_tiles = [timetable.local, *(tiles for each in timetable.rounds for tiles in each.tiles)]
        calls = [call for tiles in all_tiles for call in CudnnKernel().calls(tiles, 1, torch.device("cpu"))]
        cores = [call.tile for call in calls if isinstance(call, TileCall)]
        assert sum(core.work for core in cores) >= 0.9 * sum(tiles.work for tiles in all_tiles)
        shapes |= {(core.query_count, core.key_count) for core in cores}
    assert len(shapes) <= 10


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
@pytest.mark.parametrize("mask", MASKS)
def test_no_call_exceeds_the_limit_on_values(kernel, mask, monkeypatch):
    limit, spans = 4 * 8 * 40, []
    monkeypatch.setattr(executor, "MOST_VALUES", limit)
    kernel_class = type(next(each for each in KERNELS if each.name == kernel))
    backward = kernel_class.backward

    def measured(self, call, *operands):
        spans.extend(x.shape[1] * x.stride(1) for x in operands[:5])
        return backward(self, call, *operands)

    monkeypatch.setattr(kernels, "agrees_with_tiled", lambda *_: True)
    monkeypatch.setattr(kernel_class, "backward", measured)
    assert_exact(kernel, [150, 9, 41], 2, {}, torch.bfloat16, **mask)
    assert 0 < max(spans) <= 2 * limit  # windowed tiles may repeat keys


@pytest.mark.parametrize("window", [None, 300])
def test_efficient_attention_is_exact_in_fp32(window):
    assert_exact("efficient", [900], 2, {}, torch.float32, window=window)


def test_keys_that_arrive_beside_narrow_values_are_aligned():
    assert_exact("flash", [96], 2, {"dim": 16, "v_dim": 4})


@pytest.mark.parametrize("route", ["direct", slow("neighbour")])
def test_bf16_error_does_not_grow_with_the_ring(route):
    inputs = random_inputs(512, heads=2, kv_heads=1, dim=32, dtype=torch.bfloat16)
    exact = dense(inputs, [512])
    one, many = (errors(ring(inputs, Layout.zigzag([512], cp), kernel="flash", route=route), exact) for cp in (1, 32))
    assert (many <= 1.5 * one).all()


@pytest.mark.parametrize("causal", [True, False])
def test_a_ring_step_of_many_short_documents_is_one_call(causal):
    docs = 12 * DOCS
    for rank in range(4):
        plan = make_plan(Layout.zigzag(docs, 4, split_all=True), Mask.documents(docs, causal), rank)
        for tiles in plan.all_tiles:
            assert len(FlashKernel().calls(tiles, 1, torch.device("cpu"))) == 1


def test_long_documents_of_a_packed_row_are_never_copied(monkeypatch):
    docs = [20000, 900, 17000, 700, 40, 30000]
    for tiles in make_plan(Layout.zigzag(docs, 2, split_all=True), Mask.documents(docs), 0).all_tiles:
        calls = FlashKernel().calls(tiles, 1, torch.device("cpu"))
        assert sum(len(call.queries) for call in calls if not isinstance(call.queries, slice)) < 1000
    monkeypatch.setattr(varlen, "_ENOUGH_QUERIES", 15)
    assert_exact("flash", DOCS, 2, {}, window=20)


@pytest.mark.parametrize(
    ("kernel", "docs", "window"), [("flash", DOCS, 50), ("efficient", DOCS, 50), ("cudnn", [512], None)]
)
def test_the_real_schemas_accept_the_calls_and_no_value_is_read(kernel, docs, window):
    """Meta tensors have no values, so any host sync would raise."""
    layout = Layout.zigzag(docs, 2)

    def play(transport):
        shape = 1, 4, layout.counts[transport.rank], 64
        leaves = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
        ring_attention(*leaves, layout, transport, window=window, kernel=kernel).sum().backward()
        return all(leaf.grad.shape == shape for leaf in leaves)

    assert all(play_ring(2, play))


@pytest.mark.parametrize(
    ("kernel", "docs", "window"),
    [("flash", DOCS, 30), slow("flash3", DOCS, None), slow("efficient", DOCS, 30), slow("cudnn", [1100], None)],
)
def test_the_keys_beyond_a_position_bias_are_exact(kernel, docs, window):
    assert worst_error(docs, 2, window, dtype=torch.float16, kernel=kernel) < torch.finfo(torch.float16).eps
