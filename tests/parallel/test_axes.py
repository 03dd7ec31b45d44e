"""Loss, gradient norm and updated weights on each kind of mesh."""

import pytest

from tests.parallel.training import check_training
from tests.support.breadth import slow
from tests.support.models import tiny_model
from tests.sweep import checks

TIED = {"tie_word_embeddings": True}
LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}


@pytest.mark.parametrize("other", [slow("dp"), slow("tp"), "pp"])
def test_cp_with_each_other_axis(ranks, other):
    shares = ranks(4, check_training, {"cp": 2} | ({} if other == "dp" else {other: 2}))
    if other == "tp" and "model.embed_tokens" not in tiny_model().tp_plan:
        pytest.skip("exact, but this version's tp_plan leaves the embeddings whole")
    assert shares == pytest.approx([1 / 4] * 4, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("config", [None, TIED])
def test_all_four_axes(fresh_ranks, config):
    shares = fresh_ranks(16, check_training, {"pp": 2, "cp": 2, "tp": 2}, config=config, timeout=550)
    assert config or shares == pytest.approx([1 / 16] * 16, rel=0.05)


def test_replicas_shard_over_part_of_dp(ranks):
    assert ranks(4, check_training, {"cp": 2}, replicas=2) == pytest.approx([1 / 2] * 4, rel=0.05)


@pytest.mark.parametrize(
    ("world", "sizes", "settings"),
    [
        slow(4, {"tp": 2, "pp": 2}, {"reentrant": False}),
        slow(4, {"tp": 2, "cp": 2}, {"reentrant": True}),
        slow(4, {"pp": 2}, {"replicas": 2, "reentrant": True}),
        slow(4, {"tp": 2}, {"replicas": 2}),
        (3, {"pp": 3}, {}),
        slow(2, {"cp": 2}, {"microbatches": 2}),
        (2, {"cp": 2}, {"data_parallel": "ddp"}),
        slow(2, {"tp": 2}, {"data_parallel": None}),
    ],
)
def test_tied_embeddings(ranks, world, sizes, settings):
    ranks(world, check_training, sizes, config=TIED | {"num_hidden_layers": 4 if world == 3 else 2}, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen2", {}),  # biases
        ("qwen3", {}),  # norms that all heads share
        ("phi3", {}),  # fused projections
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}),  # arithmetic outside the modules
        ("mixtral", {"num_local_experts": 3}),
        ("deepseek_v3", LATENT),
    ],
)
def test_families_under_tp_and_pp(ranks, kind, config):
    ranks(4, check_training, {"tp": 2, "pp": 2}, kind, config)


@pytest.mark.slow
def test_lora_in_a_pipeline(ranks):
    ranks(2, check_training, {"pp": 2}, lora=True)


@pytest.mark.slow
def test_an_embedding_with_a_norm_inside_stays_whole_under_tp(ranks):
    assert ranks(2, checks.check_on_mesh, "muse_glimmer", "tp")[0] == ("exact", "")
