"""The Inkling models, whose attention has a bias for each query and distance."""

import copy
import warnings
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CONFIG_MAPPING

import ringspan
from ringspan import UnsupportedError
from tests.model.test_indexed import BATCHES, check_on_a_mesh, largest_tensor
from tests.support.breadth import cases
from tests.support.models import assert_exact, assert_same, mean, on_ring, packed_batch, step, tiny_model

pytestmark = [
    pytest.mark.skipif("inkling2_text" not in CONFIG_MAPPING, reason="this transformers lacks the family"),
    pytest.mark.filterwarnings("ignore:.*carries its state"),
]

KINDS = "inkling_text", "inkling2_text"
SMALL = {
    **{"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window_size": 9, "rel_extent": 6, "d_rel": 4},
    **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 8, "unpadded_vocab_size": 97},
    **{"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    **{"log_scaling_n_floor": 8, "log_scaling_alpha": 0.5},
}


def biased(kind):
    return tiny_model(kind, **SMALL)


@pytest.mark.parametrize(
    ("kind", "batch"),
    cases(KINDS, ["plain", "left", "hole", "two tokens", "positions"], quick=[("inkling_text", "left")]),
)
def test_loss_and_gradients_are_exact(kind, batch):
    warnings.filterwarnings("ignore" if batch == "hole" else "error", ".*gathered sequence")
    assert_exact(biased(kind), packed_batch([9, 1, 30]) if batch == "positions" else BATCHES[batch], 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("reentrant", "options"),
    [(True, {"head_parallel": 2}), (False, {"offload": True, "tile_kv_heads": 1}), (False, {"keep_attention": False})],
)
def test_checkpointing(kind, reentrant, options):
    model, batch = biased(kind), BATCHES["left"]
    expected = step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(mean(on_ring(model, 2, lambda sharded: step(sharded, batch), **options)), expected)


@pytest.mark.slow
def test_a_frozen_table_under_adapters():
    config = LoraConfig(r=4, target_modules=["r_proj", "q_proj"], init_lora_weights=False)
    assert_exact(get_peft_model(biased("inkling_text"), config), BATCHES["right"], 2)


@pytest.mark.slow
def test_two_backward_passes_through_one_graph():
    def twice(model):
        loss = model(**BATCHES["plain"]).loss
        loss.backward(retain_graph=True)
        return loss

    assert_exact(biased("inkling_text"), twice, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_as_large_as_tokens_by_row(kind):
    assert largest_tensor(biased(kind), 8192) < 8192 * 4096 / 4


@pytest.mark.slow
def test_a_hook_on_the_bias_is_exact():
    model = biased("inkling_text")
    model.model.layers[1].self_attn.rel_logits_proj.register_forward_hook(lambda _, __, bias: bias.tanh())
    assert_exact(model, BATCHES["plain"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_generation_is_refused_on_the_ring_and_runs_whole(kind):
    model, settings = biased(kind).eval(), {"input_ids": BATCHES["plain"]["input_ids"], "max_new_tokens": 4}
    expected = copy.deepcopy(model).generate(**settings)

    def play(sharded):
        sharded(**BATCHES["plain"])
        with pytest.raises(UnsupportedError, match="self_attn adds a position bias"):
            ringspan.generate(sharded, **settings)
        return sharded.generate(**settings)

    assert all(torch.equal(ids, expected) for ids in on_ring(model, 2, play))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "compiled"), [("inkling_text", True), ("inkling2_text", False)])
def test_with_sharded_weights(fresh_ranks, kind, compiled):
    fresh_ranks(2, check_on_a_mesh, partial(biased, kind), {"cp": 2}, compiled)
