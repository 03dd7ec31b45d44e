"""Masks and biases on the device's kernels, against dense float64 attention."""

import pytest
import torch

from ringspan import Layout
from tests.support import devices
from tests.support.dense import errors, random_inputs
from tests.support.masks import MASKS, as_tensor, dense_attention, masked_ring

pytestmark = pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
TOKENS = 600


def relative_bias(table):
    return lambda score, b, h, q, kv: score + table[h, (q - kv) % 5]


@pytest.mark.parametrize(
    ("name", "form", "bias"),
    [
        ("window_with_sinks", "mask_mod", None),
        ("block_diffusion", "mask_mod", None),
        ("prefix_lm", "mask_mod", relative_bias),
        ("draft_tree", "tensor", None),
    ],
)
def test_a_mask_runs_on_fused_kernels(device, name, form, bias):
    shown = as_tensor(mask := MASKS[name](TOKENS), 1, 1, TOKENS, TOKENS)
    mask = shown.to(devices.current()) if form == "tensor" else mask
    inputs = [x.transpose(1, 2) for x in random_inputs(TOKENS, dim=32, batch=2, dtype=torch.bfloat16)]
    table = torch.linspace(-1, 1, 20).view(4, 5)
    leaves = [x.double().requires_grad_() for x in (*inputs[:3], table)]
    out = dense_attention(*leaves[:3], shown, score_mod=bias and bias(leaves[3]))
    exact = [out, *torch.autograd.grad(out, leaves, inputs[3].double(), materialize_grads=True)]
    *inputs, table = (x.to(devices.current()) for x in (*inputs, table))
    found = masked_ring(inputs, table, Layout.balanced([TOKENS], 2, mask), bias, mask=mask)
    count = 5 if bias else 4
    assert errors([x.cpu() for x in found[:count]], exact[:count]).max() < torch.finfo(torch.bfloat16).eps
