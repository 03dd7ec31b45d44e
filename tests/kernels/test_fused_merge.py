"""The Triton merge: its numbers under Triton's interpreter, and that it compiles for each GPU."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ringspan.kernels import self_check
from ringspan.kernels.merge import gpu_merge, plain_merge
from tests.support.breadth import slow

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from ringspan.kernels import fused_merge  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(fused_merge, "merge_kernel", InterpretedFunction(fused_merge.merge_kernel.fn))
    monkeypatch.setattr(self_check, "_verdicts", {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [12, 128])
@pytest.mark.parametrize("queries", [slice(3, 26), torch.arange(0, 46, 2)])
def test_merged_blocks_equal_one_softmax(interpreted, dtype, dim, queries):
    torch.manual_seed(0)
    block_outs = torch.randn(3, 2, 2, 23, dim + 4).to(dtype).transpose(2, 3)[..., :dim]  # as kernels return them
    block_lses = (100 + 3 * torch.randn(3, 2, 2, 23)).mT  # a plain exp would overflow
    out, lse = torch.zeros(2, 50, 5, dim), torch.full((2, 50, 5), -torch.inf)
    exact_out, exact_lse = out.double(), lse.double()
    exact_out[:, queries, 1:3] = (block_lses.double().softmax(0)[..., None] * block_outs).sum(0)
    exact_lse[:, queries, 1:3] = block_lses.double().logsumexp(0)
    for block in zip(block_outs, block_lses, strict=True):
        fused_merge.fused_merge(out[:, :, 1:3], lse[:, :, 1:3], queries, *block)
    torch.testing.assert_close(out, exact_out.float())
    torch.testing.assert_close(lse, exact_lse.float())


def test_the_self_check_accepts_it(interpreted):
    assert gpu_merge.__wrapped__(CPU, torch.float16, 24) is fused_merge.fused_merge


def test_a_wrong_or_missing_kernel_gives_way_to_the_plain_merge(interpreted, monkeypatch):
    monkeypatch.setattr(fused_merge, "fused_merge", lambda *operands: plain_merge(*operands[:4], 1.01 * operands[4]))
    with pytest.warns(UserWarning, match="skips the fused merge.*is off by"):
        assert gpu_merge.__wrapped__(CPU, torch.float16, 24) is plain_merge
    monkeypatch.setitem(sys.modules, fused_merge.__name__, None)
    with pytest.warns(UserWarning, match="skips the fused merge.*ModuleNotFoundError"):
        assert gpu_merge.__wrapped__(CPU, torch.float16, 32) is plain_merge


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

    out, lse = torch.zeros(1, 16, 32, 128), torch.zeros(1, 16, 32)
    for queries in slice(8), torch.arange(8):
        fused_merge.fused_merge(out, lse, queries, out[:, :8].bfloat16(), torch.zeros(1, 32, 8).mT)
    for binary in binaries[0], binaries[1]:
        assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"]
        assert "st.global.v4" in binary.asm["ptx"]  # 16 bytes a store, or it would not reach the memory's rate
