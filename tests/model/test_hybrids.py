"""Models with recurrences or convolutions between their attention layers."""

import copy
from functools import partial

import pytest
import torch

import ringspan
from ringspan import UnsupportedError
from ringspan_patches.verify.compare import NoFloat32
from tests.model.test_batches import each_alone
from tests.support.breadth import cases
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
}
EXCHANGED = [kind for kind in HYBRIDS if kind != "jamba"]
never_gathered = pytest.mark.filterwarnings("error:.*gathered row")


def hybrid(kind, **changes):
    return tiny_model(kind, **HYBRIDS[kind] | {"initializer_range": 0.1} | changes)


def step_in_float64(model, batch):
    with NoFloat32():
        return step(model, batch)


@never_gathered
@pytest.mark.parametrize(
    ("cp", "kind"), cases([2, 3], EXCHANGED, quick=[(2, "qwen3_5_text"), (3, "bamba"), (3, "lfm2")])
)
def test_tokens_are_traded_for_heads(kind, cp):
    model, batch = hybrid(kind), padded_batch([9, 37], "left")
    if "linear_num_key_heads" not in HYBRIDS[kind]:
        return assert_exact(model, batch, cp)
    # In fp32 a delta net's A_log gradient is off by more than 1e-5 even in one process.
    model.double().set_experts_implementation("eager")
    precise_step = partial(step_in_float64, batch=batch)
    assert_same(mean(on_ring(model, cp, precise_step)), precise_step(model), tolerance=1e-11)


@never_gathered
@pytest.mark.parametrize("length", [3, 30])
def test_more_ranks_than_heads_or_tokens(length):
    assert_exact(hybrid("bamba"), plain_batch(1, length), 5)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_packed_rows(kind):
    docs = [9, 2, 26]
    batch = packed_batch(docs)
    with pytest.warns(UserWarning, match="carries its state"):
        assert_exact(hybrid(kind), batch, 3)
    marked = batch | {"cu_seq_lens_q": torch.tensor([0, *docs]).cumsum(0)}
    assert_exact(hybrid(kind), marked, 3, reference=each_alone(batch, docs))


@pytest.mark.parametrize(("kind", "changes"), [("jamba", {}), ("lfm2", {"conv_bias": True})])
def test_other_layers_run_on_the_gathered_row(kind, changes):
    model = hybrid(kind, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    with pytest.warns(UserWarning, match="Each (JambaMambaMixer|Lfm2ShortConv) layer .* gathered row"):
        assert_exact(model, padded_batch([9, 37], "left"), 3)


def test_a_gathered_layer_refuses_boundaries_that_it_cannot_keep():
    batch = plain_batch() | {"cu_seq_lens_q": torch.tensor([0, 9, 40])}
    with pytest.raises(UnsupportedError, match=r"layers\.0\.mamba .* cu_seq_lens_q"):
        on_ring(hybrid("jamba"), 2, lambda model: model(**batch))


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
