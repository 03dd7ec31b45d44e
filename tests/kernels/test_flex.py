"""The FlexAttention kernel, as far as a CPU can run it."""

import sys
from importlib import import_module

import pytest
import torch
from torch.nn.attention import flex_attention as library

from ringspan import Layout, PerformanceWarning, kernels
from ringspan.kernels import FLEX, choose_kernel, flex, self_check
from ringspan.kernels.base import Mods, Scoring
from ringspan.schedule.tiles import Tile, Tiles
from ringspan.schedule.traced import TracedMod
from tests.support import flex_stand_in
from tests.support.dense import errors, random_inputs
from tests.support.masks import MASKS, dense_attention, masked_ring

pytestmark = pytest.mark.filterwarnings("error:ringspan skips", "ignore:flex_attention called without")
CPU = torch.device("cpu")


@pytest.fixture
def unfused(pretend_gpu, monkeypatch):
    pretend_gpu(8, ["flex"])
    monkeypatch.setitem(sys.modules, "ringspan.kernels.flex_compiled", flex_stand_in)
    monkeypatch.setattr(kernels, "KERNELS", [each for each in kernels.KERNELS if each.name != "cpu"])


def chosen(dtype=torch.float32, dim=16, name="auto", **scoring):
    q = torch.empty(1, 8, 2, dim, dtype=dtype)
    return choose_kernel(q, q, Scoring(0.25, **scoring), name).name


def some_mods():
    return Mods(TracedMod.of(lambda b, h, q, kv: q >= kv, CPU), None, (8, 8))


def test_it_takes_only_what_would_fall_to_the_tiled_kernel(unfused):
    assert chosen() == "efficient"
    assert chosen(dropout=0.1) == chosen(softcap=5.0) == chosen(mods=some_mods()) == "flex"
    assert chosen(name="efficient", mods=some_mods()) == "flex"
    assert chosen(torch.float64, mods=some_mods()) == chosen(dim=8, mods=some_mods()) == "tiled"


def test_the_self_check_notices_mods_that_get_wrong_indices(unfused, monkeypatch):
    monkeypatch.setattr(flex, "_pair_reader", lambda mods: lambda h, i, j: (h * 0, h, i, j))
    with pytest.warns(PerformanceWarning, match="skips the flex kernel"):
        assert chosen(mods=some_mods()) == "tiled"


@pytest.mark.parametrize("name", ["block_diffusion", "scattered"])
def test_the_ring_is_exact(unfused, name):
    def bias(table):
        return lambda score, b, h, q, kv: score + table[h, (q - kv) % 5] + lowered[q]

    lowered = torch.zeros(400).masked_fill(torch.arange(400) == 7, torch.finfo(torch.float32).min)
    inputs = [x.transpose(1, 2) for x in random_inputs(400, dim=16, batch=2, dtype=torch.float32)]
    leaves = [x.double().requires_grad_() for x in (*inputs[:3], torch.linspace(-1, 1, 20).view(4, 5))]
    out = dense_attention(*leaves[:3], MASKS[name](400), score_mod=bias(leaves[3]))
    found = masked_ring(inputs, leaves[3].float(), Layout.zigzag([400], 2), bias, mask=MASKS[name](400), kernel="flex")
    assert errors(found, [out, *torch.autograd.grad(out, leaves, inputs[3].double())]).max() < 1e-5


def test_dropout_is_even_and_the_backward_repeats_it(unfused):
    q, k, _, grad = random_inputs(64, kv_heads=4, dim=64)
    v = torch.eye(64, dtype=torch.float64)[None, :, None].expand_as(k)  # so that the output is the kept weights
    (call,), scoring = FLEX.calls(Tiles.of([Tile(0, 64, 0, 64, -63, 63)]), 1, CPU), Scoring(0.1, dropout=0.3, seed=5)
    out, lse = FLEX.forward(call, q, k, v, scoring)
    is_kept = out > 0
    assert (
        abs(is_kept.double().mean() - 0.7) < 0.02
        and abs((is_kept[:, 1:] & is_kept[:, :-1]).double().mean() - 0.49) < 0.02
    )
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    weights = (0.1 * torch.einsum("bihd,bjhd->bihj", *leaves[:2])).softmax(3) * is_kept / 0.7
    exact = torch.einsum("bihj,bjhd->bihd", weights, leaves[2])
    found = [out, *FLEX.backward(call, grad, q, k, v, out, lse, scoring)]
    assert errors(found, [exact, *torch.autograd.grad(exact, leaves, grad)]).max() < 1e-12


@pytest.mark.slow
def test_dynamo_traces_the_call_into_torchs_own_operator(pretend_gpu, monkeypatch):
    """torch refuses the CPU a backward, though the unfused form of its operator has one. Only inductor is left out."""
    pretend_gpu(8, ["flex"])
    monkeypatch.setattr(library, "_validate_device", lambda *_: None)
    module = import_module("ringspan.kernels.flex_compiled")
    monkeypatch.setattr(module, "_compiled", torch.compile(module._flex, fullgraph=True, backend="aot_eager"))
    with torch.compiler.set_stance("force_eager"):  # as a user may, to debug
        self_check._compare_mods(FLEX, CPU, torch.float32, 2, (16, 16), has_bias=True)
    self_check._compare(FLEX, CPU, torch.float32, 2, (16, 16), softcap=True)
    q, k, v, grad = random_inputs(64, dim=16, dtype=torch.float32)
    (call,), scoring = FLEX.calls(Tiles.of([Tile(0, 64, 0, 64, -63, 0)]), 1, CPU), Scoring(0.1, dropout=0.3)
    assert all(
        x.isfinite().all() for x in FLEX.backward(call, grad, q, k, v, *FLEX.forward(call, q, k, v, scoring), scoring)
    )
