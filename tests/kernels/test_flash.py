"""The CUDA flash kernel's call sites, run against a strict stand-in and on meta tensors."""

import pytest
import torch

from ringspan import Layout, ring_attention
from ringspan.engine.in_process import play_ring
from ringspan.engine.mask import Mask
from ringspan.engine.plan import make_plan
from ringspan.kernels.flash import FlashKernel
from tests.support.dense import dense, errors, random_inputs, ring
from tests.support.flash_stand_in import flash_on_cpu

DOCS = [137, 1, 41, 2, 89, 3, 9]


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setattr(FlashKernel, "supports", lambda *_: True)
    with flash_on_cpu():
        yield


@pytest.mark.parametrize("mask", [{}, {"causal": False}, {"window": 20}, {"causal": False, "window": 11}])
@pytest.mark.parametrize(("docs", "cp", "shape"), [([96], 2, {}), (DOCS, 3, {"batch": 2, "dim": 12, "v_dim": 4})])
def test_flash_calls_are_exact(flash, mask, docs, cp, shape):
    inputs = random_inputs(sum(docs), dtype=torch.float16, **shape)
    results = ring(inputs, Layout.zigzag(docs, cp), kernel="flash", **mask)
    assert errors(results, dense(inputs, docs, **mask)).max() < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("route", ["direct", "neighbour"])
def test_bf16_error_does_not_grow_with_the_ring(flash, route):
    inputs = random_inputs(512, heads=2, kv_heads=1, dim=32, dtype=torch.bfloat16)
    exact = dense(inputs, [512])
    one, many = (errors(ring(inputs, Layout.zigzag([512], cp), kernel="flash", route=route), exact) for cp in (1, 32))
    assert (many <= 1.5 * one).all()


@pytest.mark.parametrize("causal", [True, False])
def test_a_packed_stage_is_one_call(causal):
    for rank in range(4):
        plan = make_plan(Layout.zigzag(DOCS, 4, split_all=True), Mask.documents(DOCS, causal), rank)
        for tiles in plan.local, *(stage.tiles for stage in plan.stages):
            assert len(FlashKernel().calls(tiles, 1, torch.device("cpu"))) == 1


def test_the_real_schemas_accept_the_calls_and_no_value_is_read():
    """Meta tensors have no values, so any host sync would raise."""
    layout = Layout.zigzag(DOCS, 2)

    def play(transport):
        shape = 1, 4, layout.counts[transport.rank], 64
        leaves = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
        ring_attention(*leaves, layout, transport, window=50, kernel="flash").sum().backward()
        return all(leaf.grad.shape == shape for leaf in leaves)

    assert all(play_ring(2, play))
