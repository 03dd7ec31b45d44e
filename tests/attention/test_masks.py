"""`ring_attention` with a mask or a score_mod, against dense float64 attention."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from ringspan import Layout, RingError, ring_attention
from ringspan.comm.in_process import play_ring
from tests.support.breadth import slow
from tests.support.dense import random_inputs, visible
from tests.support.masks import MASKS, as_tensor, dense_attention, masked_ring


def alibi(slopes):
    return lambda score, b, h, q, kv: score - slopes[h] * (q - kv).abs()


def assert_exact(layout, shown, bias=None, **arguments):
    inputs = [x.transpose(1, 2) for x in random_inputs(sum(layout.doc_lengths), batch=2, v_dim=4)]
    *leaves, slopes = (x.clone().requires_grad_() for x in (*inputs[:3], torch.linspace(0.01, 0.2, 4).double()))
    out = dense_attention(*leaves, shown, score_mod=bias and bias(slopes))
    expected = [out, *torch.autograd.grad(out, [*leaves, slopes], inputs[3], materialize_grads=True)]
    torch.testing.assert_close(masked_ring(inputs, slopes, layout, bias, **arguments), expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("name", ["block_diffusion", *(slow(name) for name in MASKS if name != "block_diffusion")])
@pytest.mark.parametrize("form", ["mask_mod", "BlockMask", "tensor"])
def test_each_form_on_a_balanced_layout(name, form):
    mask_mod = MASKS[name](400)
    shown = as_tensor(mask_mod, 2, 4, 400, 400)
    mask = {"mask_mod": mask_mod, "tensor": shown}.get(form)
    mask = create_block_mask(mask_mod, 2, 4, 400, 400, "cpu", 64) if mask is None else mask
    assert_exact(Layout.balanced([400], 3, mask, batch=2, heads=4), shown, mask=mask)


def test_a_mask_applies_on_top_of_documents_causal_and_window():
    docs, mask_mod = [23, 0, 3, 34], MASKS["scattered"](60)
    layout, shown = Layout.zigzag(docs, 4), as_tensor(mask_mod, 1, 1, 60, 60)
    assert_exact(layout, shown & visible(docs, causal=False), mask=mask_mod)
    assert_exact(layout, shown & visible(docs, window=9), mask=mask_mod, causal=True, window=9, head_parallel=2)


def test_a_score_mod_alone_stays_causal_and_its_tensors_get_gradients():
    assert_exact(Layout.zigzag([50, 11], 3), visible([50, 11]), alibi)


@pytest.mark.slow
def test_irregular_tiles_in_a_block_that_comes_in_halves():
    assert_exact(Layout.zigzag([2100], 2), MASKS["block_diffusion"](2100), mask=MASKS["block_diffusion"](2100))


@pytest.mark.parametrize("change", ["closure", "tensor", "no mask", "invalid"])
def test_ranks_with_different_masks_raise_even_with_a_cached_plan(change):
    layout, q = Layout.zigzag([16], 2), torch.zeros(1, 1, 8, 8)

    def play(transport):
        ids, window = torch.zeros(16), 4

        def mask(b, h, i, j):
            return (ids[i] == ids[j]) & (i - j < window)

        ring_attention(q, q, q, layout, transport, mask=mask)
        if transport.rank:
            ids[9], window = change == "tensor", 4 + (change == "closure")
            mask = {"no mask": None, "invalid": torch.ones(3, 3)}.get(change, mask)
        with pytest.raises(RingError, match="differ in"):
            ring_attention(q, q, q, layout, transport, mask=mask)

    play_ring(2, play)


def test_an_edit_of_the_masks_tensor_before_the_backward_raises():
    def play(transport):
        ids, q = torch.arange(16) % 3, torch.zeros(1, 1, 16, 8, requires_grad=True)
        out = ring_attention(q, q, q, Layout.zigzag([16], 1), transport, mask=lambda b, h, i, j: ids[i] == ids[j])
        ids.zero_()
        out.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        play_ring(1, play)
