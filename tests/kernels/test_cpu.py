"""The CPU kernel's cutting of long causal tiles."""

import pytest
import torch

from ringspan import Layout
from ringspan.kernels.cpu import CpuKernel
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from tests.support.dense import assert_equal, dense, errors, random_inputs, ring


@pytest.mark.parametrize("tokens", [513, 1025, 1300])
def test_strips_are_exact_and_cover_each_pair_once(tokens):
    docs = [5, tokens]
    layout, inputs = Layout.zigzag(docs, 1), random_inputs(sum(docs), heads=2, kv_heads=1)
    assert_equal(ring(inputs, layout, kernel="cpu"), dense(inputs, docs))
    tiles = make_plan(layout, Mask.documents(docs), 0).local
    strips = [call.tile for call in CpuKernel().calls(tiles, 1, torch.device("cpu"))]
    assert max(strip.k_stop - strip.k_start for strip in strips if strip.cuts_high) == 128
    assert sum(int((~strip.hidden("cpu")).sum()) for strip in strips) == tiles.work


def test_bf16_error_stays_near_that_of_one_fused_call():
    inputs = random_inputs(2200, heads=2, kv_heads=1, dim=32, dtype=torch.bfloat16)
    *leaves, grad = (x.transpose(1, 2).requires_grad_() for x in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    fused = [x.detach().transpose(1, 2) for x in (out, *torch.autograd.grad(out, leaves, grad))]
    exact = dense(inputs, [2200])
    assert (errors(ring(inputs, Layout.zigzag([2200], 2)), exact) <= 1.5 * errors(fused, exact)).all()
