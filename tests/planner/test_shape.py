"""What the planner reads from the configs of different families."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from ringspan.planner.read_shape import read_shape
from tests.support.breadth import slow


def shape_of(kind, **changes):
    return read_shape(AutoConfig.for_model(kind, **changes))


@pytest.mark.slow
def test_an_encoder_adds_its_weights_and_nothing_else():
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_adapters_are_counted_as_peft_makes_them(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=4)
    with torch.device("meta"):
        model = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(r=8, target_modules="all-linear"))
    weights, (trained, _) = read_shape(config).all_layers, model.get_nb_trainable_parameters()
    assert 8 * (weights.adapted + weights.adapted_experts) == pytest.approx(trained, rel=0.02)  # routers are left out


def test_a_recurrence_without_a_formula_gets_a_note():
    assert "rough" in shape_of("minimax", num_hidden_layers=2).caveats[0]


@pytest.mark.parametrize(("kind", "is_wide"), [("llama", False), ("gpt_neox", False), ("gemma", True), ("olmo2", True)])
def test_a_norm_that_scales_in_fp32_saves_a_second_copy(kind, is_wide):
    with torch.no_grad():
        assert shape_of(kind, num_hidden_layers=2).wide_norms == is_wide
