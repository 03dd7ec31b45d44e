"""What the planner reads from the configs of different families."""

import pytest
from transformers import AutoConfig

from ringspan_patches.commands.plan.read_shape import read_shape
from tests.support.breadth import slow


def shape_of(kind, **changes):
    return read_shape(AutoConfig.for_model(kind, **changes))


@pytest.mark.slow
def test_a_tower_adds_its_weights_and_nothing_else():
    config = AutoConfig.for_model("llava")
    whole, text = read_shape(config), read_shape(config.text_config)
    assert whole.parameters - text.parameters == pytest.approx(324e6, rel=0.01)  # CLIP ViT-L and the projector
    for name in "flops", "layers", "largest_layer", "mlp_width", "masks":
        assert getattr(whole, name) == getattr(text, name)


@pytest.mark.parametrize("kind", [slow("gemma4_text"), slow("inkling_text"), slow("qwen2_5_vl"), slow("mistral3")])
def test_every_attention_layer_is_counted(kind):
    shape = shape_of(kind)
    assert shape.attention_layers == shape.layers


@pytest.mark.slow
def test_of_heads_that_differ_between_layers_the_widest_counts():
    assert shape_of("gemma4_text").head_dim == 512


@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", (1, 2, 4, 8)), ("gpt_neox", (1, 2, 4, 8)), ("olmo2", (1,)), ("phi3", (1,))]
)
def test_tp_is_tried_only_where_it_shares_out_whole_heads(kind, sizes):
    assert shape_of(kind, num_hidden_layers=2).limits.tp == sizes
