"""`ringspan.generate` gives the plain model's tokens and scores, whatever sets its family apart."""

import pytest
import torch

from tests.model.test_hybrids import HYBRIDS, hybrid
from tests.support.breadth import cases, slow
from tests.support.generation import assert_generates, prompts, repeated
from tests.support.latent import latent_model
from tests.support.models import tiny_model

# One prompt is shorter than the ring, and another comes twice.
MIXED = repeated(prompts(21, 2, 13), [0, 1, 2, 0])
LATENT = {
    **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    **{"num_key_value_heads": 4, "head_dim": 4, "first_k_dense_replace": 2},
}
SHARED = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"sliding_window": 6, "global_head_dim": 8, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 4},
}
CHUNKED = {
    **{"attention_chunk_size": 8, "floor_scale": 5, "attn_scale": 1.0, "no_rope_layers": [1, 0]},
    **{"intermediate_size_mlp": 48, "num_local_experts": 2},
}
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
FAMILIES = {
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3, "sliding_window": 9},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
    "deepseek_v3": LATENT,
    "gemma4_text": SHARED,
    "llama4_text": CHUNKED,
    "mixtral": {"num_local_experts": 4},
    "gpt2": {},
    "jetmoe": {"num_local_experts": 4},  # it takes a view of attention's output
}
QUICK = ("gpt_oss", 3), ("deepseek_v3", 3), ("gemma4_text", 3), ("llama4_text", 3)


@pytest.mark.parametrize(("kind", "cp"), cases(FAMILIES, [1, 3, 4], quick=QUICK))
def test_families(kind, cp):
    model = tiny_model(kind, **FAMILIES[kind]).eval()
    for layer in model.model.layers if kind == "gpt_oss" else ():
        layer.self_attn.sinks.data = torch.arange(4.0)
    assert_generates(model, cp, **MIXED, max_new_tokens=14, do_sample=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_a_window_counts_the_padding_inside_a_prompt(kind):
    batch = prompts(21, 13)
    batch["attention_mask"][:, -4:-2] = 0
    assert_generates(tiny_model(kind, **FAMILIES[kind]), 3, **batch)


@pytest.mark.parametrize(
    ("rope", "use_cache"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, True),
        slow({"rope_type": "dynamic", "factor": 4.0}, False),  # which turns all keys anew, and gives other scores
        slow(LONGROPE | {"original_max_position_embeddings": 24}, True),
    ],
)
def test_rope_that_depends_on_the_whole_row(rope, use_cache):
    model = tiny_model(max_position_embeddings=16, rope_parameters=rope | {"rope_theta": 100.0})
    assert_generates(model, 2, **MIXED, use_cache=use_cache)


@pytest.mark.slow
def test_phi3_prefills_again_where_its_rope_changes():
    model = tiny_model("phi3", original_max_position_embeddings=24, rope_parameters=LONGROPE | {"rope_theta": 100.0})
    assert_generates(model, 3, **MIXED, min_new_tokens=8)


@pytest.mark.parametrize(("kind", "cp"), cases(HYBRIDS, [2, 5], quick=[("qwen3_5_text", 2)]))
def test_hybrids(kind, cp):
    """At cp=5, a rank has none of the four heads."""
    assert_generates(hybrid(kind), cp, **MIXED, do_sample=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gathered sequence")
def test_mamba():
    assert_generates(tiny_model("mamba"), 3, **prompts(9, 4), do_sample=True, num_return_sequences=2)


@pytest.mark.slow
def test_a_prefill_in_which_the_latent_may_travel():
    assert_generates(latent_model().eval(), 4, **repeated(prompts(61, 40), [0, 1, 0]), do_sample=True)
