"""The count of work behind MFU and the planner's times."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ringspan.planner.read_shape import read_shape
from ringspan.training import flops_per_token
from tests.support.models import plain_batch, tiny_model


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 4, "sliding_window": None})],
)
def test_flops_are_those_that_torch_counts(kind, changes):
    model = tiny_model(kind, **changes)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**plain_batch(1, 40)).loss.backward()
    every_key = torch.full((1, 40), 39)  # eager attention computes the masked half too
    assert 40 * flops_per_token(model)(every_key) == pytest.approx(counter.get_total_flops(), rel=1e-3)

    planned = read_shape(model.config)
    forward = 40 * planned.flops.per_token + planned.layers * 40 * 40 * planned.flops.per_pair
    assert 3 * forward == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_window_caps_the_keys():
    windowed, full = (flops_per_token(tiny_model("mistral", sliding_window=size)) for size in (5, None))
    assert windowed(torch.tensor([2, 30])) == full(torch.tensor([2, 4]))


@pytest.mark.parametrize("key", ["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"])
def test_the_meter_and_the_planner_read_the_same_keys_for_active_experts(key):
    model = tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=2, sliding_window=None)
    position = torch.zeros(1)
    expected = flops_per_token(model)(position), read_shape(model.config).flops
    model.config.update({"num_experts_per_tok": 0, key: 2})
    assert (flops_per_token(model)(position), read_shape(model.config).flops) == expected
