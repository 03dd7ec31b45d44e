"""The Triton merge: its numbers under Triton's interpreter, and that it compiles for each GPU."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ringspan import Layout
from ringspan.attention import totals
from ringspan.kernels import merge, self_check
from ringspan.kernels.base import Share
from ringspan.kernels.merge import fused_merge_works, fused_where_possible
from tests.support.breadth import slow
from tests.support.dense import dense, errors, random_inputs, ring

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from ringspan.kernels import fused_merge  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture
def interpreted(monkeypatch):
    for name in "merge_kernel", "_lines", "_numbers":
        monkeypatch.setattr(fused_merge, name, InterpretedFunction(getattr(fused_merge, name).fn))
    monkeypatch.setattr(self_check, "_verdicts", {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [12, 128])
@pytest.mark.parametrize("queries", [slice(3, 26), torch.arange(0, 46, 2)])
def test_merged_blocks_equal_one_softmax(interpreted, dtype, dim, queries):
    torch.manual_seed(0)
    block_outs = torch.randn(3, 2, 2, 23, dim + 4).to(dtype).transpose(2, 3)[..., :dim]  # as kernels return them
    block_lses = (100 + 3 * torch.randn(3, 2, 2, 23)).mT  # a plain exp would overflow
    out, lse = torch.full((2, 50, 2, dim), torch.nan), torch.full((2, 50, 2), -torch.inf)
    exact_out, exact_lse = torch.zeros_like(out).double(), lse.double()
    exact_out[:, queries] = (block_lses.double().softmax(0)[..., None] * block_outs).sum(0)
    exact_lse[:, queries] = block_lses.double().logsumexp(0)
    shares = [Share(queries, *block) for block in zip(block_outs, block_lses, strict=True)]
    fused_where_possible(None, shares[:2], out, lse)
    fused_where_possible(out, shares[2:], out, lse)
    torch.testing.assert_close(out, exact_out.float())
    torch.testing.assert_close(lse, exact_lse.float())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("docs", "cp", "settings"),
    [
        ([48], 4, {}),
        ([37, 2, 22], 3, {"window": 9, "sinks": torch.linspace(-1, 2, 4)}),
        slow([90], 9, {"route": "neighbour"}),
    ],
)
def test_a_ring_whose_results_wait_as_on_a_gpu_is_exact(interpreted, monkeypatch, docs, cp, settings, fused):
    monkeypatch.setattr(totals, "_lets_results_wait", lambda device: True)
    monkeypatch.setattr(totals, "MOST_WAITING", 3)
    if fused:
        monkeypatch.setattr(merge, "chosen_merge", lambda *_: fused_where_possible)
    inputs, attention = random_inputs(sum(docs), batch=2, dtype=torch.float32), settings.copy()
    attention.pop("route", None)
    assert errors(ring(inputs, Layout.zigzag(docs, cp), **settings), dense(inputs, docs, **attention)).max() < 1e-6


def test_the_self_check_accepts_it(interpreted):
    assert fused_merge_works(CPU, torch.float16, 24)


def test_a_wrong_or_missing_kernel_fails_the_self_check(interpreted, monkeypatch):
    right = fused_merge.merge_consecutive
    monkeypatch.setattr(fused_merge, "merge_consecutive", lambda total, shares, *rest: right(total, shares[:1], *rest))
    with pytest.warns(UserWarning, match="skips the fused merge.*is off by"):
        assert not fused_merge_works(CPU, torch.float16, 24)
    monkeypatch.setitem(sys.modules, fused_merge.__name__, None)
    with pytest.warns(UserWarning, match="skips the fused merge.*ModuleNotFoundError"):
        assert not fused_merge_works(CPU, torch.float16, 32)


@pytest.mark.parametrize("capability", [slow(80), 90, slow(100)])
def test_the_launches_compile(capability, tmp_path, monkeypatch):
    """Triton specializes the real arguments, as on a GPU, and stops just short of the launch."""
    target = GPUTarget("cuda", capability, 32)
    gpu = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=id, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, binaries = fused_merge.merge_kernel, []
    compile_only = partial(kernel.run, warmup=True)
    monkeypatch.setattr(kernel, "run", lambda *args, grid, warmup: binaries.append(compile_only(*args, grid=grid)))

    def merge_outputs(tokens, first):
        out, lse = torch.zeros(1, tokens, 32, 128).bfloat16(), torch.zeros(1, 32, tokens).mT
        late = Share(slice(first, tokens), out[:, first:].clone(), torch.zeros(1, 32, tokens - first).mT)
        fused_where_possible(None, [Share(slice(0, tokens), out.clone(), lse.clone()), late], out, lse)

    merge_outputs(32, 16)
    merge_outputs(19, 1)
    assert binaries[0] is binaries[1]  # other lengths need no other kernel
    total = torch.zeros(1, 16, 32, 128)
    fused_merge.merge_scattered(
        total, Share(torch.arange(8), total[:, :8].bfloat16(), total[:, :8, :, 0]), total[..., 0]
    )
    fused_where_possible(total, [Share(slice(0, 8), total[:, :8].bfloat16())], total, None)
    assert len(binaries) == 4
    for binary in binaries:
        assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"]
        assert "st.global.v4" in binary.asm["ptx"]  # 16 bytes a store, or it would not reach the memory's rate
