"""A transformers decoder under a mask of the user's: a 4-D tensor, a BlockMask or an overlay."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from transformers import LlamaModel
from transformers.masking_utils import create_causal_mask

from tests.support.breadth import slow
from tests.support.models import assert_exact, assert_same, mean, on_ring, padded_batch, plain_batch, step, tiny_model

gathers_nothing = pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
LENGTH = 40


def window_with_sinks(sequence, head, query, key):
    return (key <= query) & ((query - key < 7) | (key < 2 + sequence))


def dense(rows):
    indices = torch.meshgrid(*map(torch.arange, (rows, 1, LENGTH, LENGTH)), indexing="ij")
    return window_with_sinks(*indices)


def alibi(rows):
    distances = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)) * torch.tensor([0.1, 0.2, 0.4, 0.8])[
        :, None, None
    ]
    return (-distances).expand(rows, -1, -1, -1).masked_fill(~dense(rows), torch.finfo(torch.float32).min)


@pytest.mark.parametrize("make", [dense, alibi])
@pytest.mark.parametrize("rows", [3, slow(1)])
@gathers_nothing
def test_a_4d_mask(make, rows):
    """The positions restart, as those of a draft tree do, but the mask alone says what is seen."""
    batch = plain_batch(rows, LENGTH) | {"attention_mask": make(rows), "position_ids": torch.arange(LENGTH)[None] % 9}
    assert_exact(tiny_model(attention="sdpa"), batch, 3)


@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_a_4d_mask_in_eager_attention():
    assert_exact(tiny_model(), plain_batch(2, LENGTH) | {"attention_mask": alibi(2)}, 2)


@gathers_nothing
def test_a_block_mask():
    """In one process, FlexAttention has no backward on the CPU."""
    model, batch = tiny_model(attention="sdpa"), plain_batch(2, LENGTH)
    expected = step(model, batch | {"attention_mask": dense(2)})
    model.set_attn_implementation("flex_attention")
    blocks = create_block_mask(window_with_sinks, 2, None, LENGTH, LENGTH, "cpu", BLOCK_SIZE=8)
    assert_same(mean(on_ring(model, 2, lambda own: step(own, batch | {"attention_mask": blocks}))), expected)


class WithPrefix(LlamaModel):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        embeddings = self.embed_tokens(input_ids)
        mask = create_causal_mask(
            self.config, embeddings, attention_mask, None, or_mask_function=lambda b, h, q, k: (k < 5) | (k % 11 == 0)
        )
        return super().forward(attention_mask=mask, **kwargs | {"inputs_embeds": embeddings})


@gathers_nothing
def test_an_overlay():
    model = tiny_model(attention="sdpa")
    model.model.__class__ = WithPrefix
    assert_exact(model, padded_batch([LENGTH, 17, 30], "right"), 3)
