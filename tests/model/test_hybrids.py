"""Models with recurrences or convolutions between their attention layers."""

import copy
from functools import partial

import pytest
import torch
from transformers import CONFIG_MAPPING

import ringspan
from ringspan import UnsupportedError
from ringspan_patches.verify.compare import NoFloat32
from tests.model.test_batches import each_alone
from tests.support.breadth import cases, slow
from tests.support.models import (
    assert_exact,
    assert_same,
    mean,
    on_ring,
    packed_batch,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
)

DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "head_dim": 24,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
KIMI = {
    **{"layer_types": ["linear_attention", "full_attention"], "first_k_dense_replace": 2, "num_key_value_heads": 4},
    **{"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
}
HYBRIDS = {
    "qwen3_5_text": DELTA | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1, 1]}},
    "qwen3_next": DELTA | EXPERTS,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_n_groups": 2},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "kimi_linear": KIMI | {"linear_head_dim": 8, "linear_num_heads": 4},
    "bailing_hybrid": KIMI | {"num_mtp_layers": 0},
    "mamba": {"state_size": 4},
}
MINIMAX = {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2, "block_size": 16}
DELTA_RULES = "qwen3_5_text", "qwen3_next", "kimi_linear", "bailing_hybrid"
never_gathered = pytest.mark.filterwarnings("error:.*gathered sequence")


def hybrid(kind, **changes):
    """Its state lasts for the whole row. As initialized, it would hardly reach the next rank but one."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {kind}.")
    model = tiny_model(kind, **(HYBRIDS | {"minimax": MINIMAX})[kind] | {"initializer_range": 0.1} | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-5, -2, parameter.numel()).view_as(parameter)
        elif name.endswith(("dt_bias", "dt_proj.bias", "conv1d.bias")):
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    return model


def step_in_float64(model, batch):
    with NoFloat32():
        return step(model, batch)


def assert_hybrid_exact(model, batch, cp, reference=None, **options):
    if model.config.model_type not in DELTA_RULES:
        return assert_exact(model, batch, cp, reference, **options)
    # In fp32 a delta net's A_log gradient is off by more than 1e-5 even in one process.
    model.double().set_experts_implementation("eager")
    results = on_ring(model, cp, partial(step_in_float64, batch=batch), **options)
    assert_same(mean(results), step_in_float64(model, reference or batch), tolerance=1e-11)


@never_gathered
@pytest.mark.parametrize(
    ("cp", "kind"),
    cases([2, 3], [*HYBRIDS, "minimax"], quick=[(2, "qwen3_5_text"), (3, "bamba"), (3, "lfm2"), (3, "jamba")]),
)
def test_layers_with_known_kernels_run_on_the_shard(kind, cp):
    assert_hybrid_exact(hybrid(kind), padded_batch([9, 37], "left"), cp)


@never_gathered
@pytest.mark.parametrize(("kind", "length"), cases(["bamba", "jamba"], [3, 30], quick=[("bamba", 3), ("bamba", 30)]))
def test_more_ranks_than_heads_or_tokens(kind, length):
    assert_exact(hybrid(kind), plain_batch(1, length), 5)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba", slow("jamba"), slow("minimax")])
def test_packed_rows(kind):
    docs = [9, 2, 26]
    batch = packed_batch(docs)
    with pytest.warns(UserWarning, match="carries its state"):
        assert_exact(hybrid(kind), batch, 3)
    marked = batch | {"cu_seq_lens_q": torch.tensor([0, *docs]).cumsum(0)}
    assert_exact(hybrid(kind), marked, 3, reference=each_alone(batch, docs))


def with_a_mixer_of_its_own(kind, name):
    """A subclass that also adds up its earlier outputs, which no stand-in covers."""
    model = hybrid(kind)
    layer = model.get_submodule(name)
    stock = type(layer)

    @ringspan.declare  # as if a new release of transformers had brought it
    class Summing(stock):
        def forward(self, hidden_states, **keywords):
            result = stock.forward(self, hidden_states, **keywords)
            return (result[0].cumsum(1), None) if isinstance(result, tuple) else result.cumsum(1)

    layer.__class__ = Summing
    return model


@pytest.mark.parametrize(
    "build",
    [
        partial(with_a_mixer_of_its_own, "jamba", "model.layers.0.mamba"),
        partial(hybrid, "lfm2", conv_bias=True),
    ],
)
def test_other_layers_run_on_the_gathered_row(build):
    model = build()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    with pytest.warns(UserWarning, match="Each (Summing|Lfm2ShortConv) layer .* gathered sequence"):
        assert_exact(model, padded_batch([9, 37], "left"), 3)


@pytest.mark.slow
def test_only_the_stock_lightning_attention_is_replaced():
    with pytest.warns(UserWarning, match="Each Summing layer .* gathered sequence"):
        assert_exact(with_a_mixer_of_its_own("minimax", "model.layers.0.self_attn"), plain_batch(), 3)


def test_a_gathered_layer_refuses_boundaries_that_it_cannot_keep():
    batch = plain_batch() | {"cu_seq_lens_q": torch.tensor([0, 9, 40])}
    with pytest.raises(UnsupportedError, match=r"layers\.0\.mamba .* cu_seq_lens_q"):
        on_ring(with_a_mixer_of_its_own("jamba", "model.layers.0.mamba"), 2, lambda model: model(**batch))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jamba", "kimi_linear", "minimax"])
def test_padding_inside_a_row(kind):
    batch = padded_batch([20, 37], "right")
    batch["attention_mask"][:, 7:9] = 0
    batch["labels"][:, 7:10] = -100
    with pytest.warns(UserWarning, match="gathered sequence"):
        assert_hybrid_exact(hybrid(kind), batch, 3)


@pytest.mark.slow
def test_minimax_generates_only_on_one_rank():
    model, prompt = hybrid("minimax").eval(), {"input_ids": plain_batch()["input_ids"], "max_new_tokens": 3}
    assert all(ids.equal(model.generate(**prompt)) for ids in on_ring(model, 2, lambda own: own.generate(**prompt)))
    with pytest.raises(UnsupportedError, match="cache of its own"):
        on_ring(model, 2, lambda own: ringspan.generate(own, **prompt))


@pytest.mark.slow
def test_a_layer_that_gets_no_mask_refuses_checkpointing():
    model = hybrid("mamba")
    model.gradient_checkpointing_enable()
    with pytest.raises(UnsupportedError, match="Turn activation checkpointing off"):
        on_ring(model, 2, lambda own: step(own, plain_batch()))


def check_fsdp(kind):
    plain, batch = hybrid(kind), plain_batch(1, 37)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    ringspan.parallelize(model, ringspan.init_mesh(cp=2))
    assert_same(step(model, batch), step(plain, batch))
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3}
    assert model.eval().generate(**prompt).equal(plain.eval().generate(**prompt))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "jamba"])
def test_fsdp_checkpointing_and_generation(ranks, kind):
    ranks(2, check_fsdp, kind)


def test_saved_activations_fall_with_cp():
    model, batch = hybrid("qwen3_5_text", linear_num_key_heads=4), plain_batch(1, 512)
    model.set_attn_implementation("sdpa")

    def saved_bytes(model):
        storages = {}
        weights = {parameter.data_ptr() for parameter in model.parameters()}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model.model(batch["input_ids"], use_cache=False)
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    share = max(on_ring(model, 4, saved_bytes)) / saved_bytes(model)
    print(f"share {share:.3f}")
    assert share <= 0.35
