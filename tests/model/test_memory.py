"""tile_tokens, tile_kv_heads and offload, alone and with the other options, against the untouched model."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from ringspan.attention import ring
from ringspan.comm.host_memory import Offloader
from tests.support.breadth import slow
from tests.support.models import TINY, assert_exact, assert_same, on_ring, packed_batch, plain_batch, step, tiny_model
from tests.support.watching import tokens_in_linear_layers
from tests.sweep import checks

LEAN = {"tile_tokens": 4, "tile_kv_heads": 1, "offload": True}


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        slow({"tile_tokens": 4}),
        slow({"tile_kv_heads": 4}),  # passes of four and two heads
        slow({"offload": True}),
        LEAN,
        LEAN | {"keep_attention": False, "route": "neighbour"},
        slow(LEAN | {"head_parallel": 2, "route": "neighbour"}),
        LEAN | {"head_parallel": 2, "keep_attention": False, "tile_kv_heads": 2},
    ],
    ids=str,
)
def test_options_are_exact(options, reentrant):
    model = checkpointed(tiny_model(num_attention_heads=12, num_key_value_heads=6, hidden_size=48), reentrant)
    assert_exact(model, packed_batch([29, 1, 9]), cp=4 if "head_parallel" in options else 3, **options)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3_text", {"sliding_window": 5}),  # norms on [1, heads, tokens, dim]
        ("qwen3", {}),  # norms on [1, tokens, heads, dim]
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}),  # sinks
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}),
    ],
)
@pytest.mark.filterwarnings("error:tile_tokens leaves")
def test_families_are_exact_without_checkpointing(kind, changes):
    assert_exact(tiny_model(kind, **changes), plain_batch(1, 30), cp=2, tile_tokens=4, tile_kv_heads=1)


@pytest.mark.parametrize("keep_attention", [False, True])
@pytest.mark.parametrize("checkpoints", ["all", "reentrant", "every other layer"])
def test_attention_parks_its_operands_on_a_very_long_shard(checkpoints, keep_attention, monkeypatch):
    parked, park_now = [], Offloader.park_now
    monkeypatch.setattr(ring, "MOST_KEPT_QUERIES", 0)
    monkeypatch.setattr(Offloader, "park_now", lambda *args: parked.append(1) or park_now(*args))
    model = checkpointed(tiny_model(), reentrant=checkpoints == "reentrant")
    model.model.layers[0].gradient_checkpointing = checkpoints != "every other layer"
    assert_exact(model, packed_batch([29, 1, 9]), cp=2, keep_attention=keep_attention, **LEAN)
    assert parked


def test_offload_on_a_rank_with_no_token():
    assert_exact(checkpointed(tiny_model()), plain_batch(1, 3), cp=4, **LEAN)


def test_lora_is_exact():
    adapters = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    assert_exact(get_peft_model(checkpointed(tiny_model()), adapters), plain_batch(), cp=2, **LEAN)


def test_dropout_draws_the_same_in_a_recompute():
    adapters = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    model = get_peft_model(tiny_model(attention_dropout=0.3), adapters)

    def seeded_step(model):
        torch.manual_seed(1)
        return step(model, plain_batch())

    (kept,) = on_ring(model, 1, seeded_step, **LEAN | {"offload": False})
    (recomputed,) = on_ring(checkpointed(copy.deepcopy(model)), 1, seeded_step, **LEAN)
    assert_same(recomputed, kept)


def test_a_checkpointed_mlp_runs_twice_in_tiles_as_it_does_whole():
    def tiles_run(model):
        step(model, plain_batch())  # the first step also probes the model
        with tokens_in_linear_layers(TINY["intermediate_size"]) as sizes:
            step(model, plain_batch())
        return sizes

    # The layer's recompute stops after the first tile.
    model = checkpointed(tiny_model(num_hidden_layers=1))
    assert on_ring(model, 1, tiles_run, tile_tokens=4) == [[4, 4] * (10 + 1 + 10)]


def test_bad_input():
    with pytest.raises(ValueError, match="Turn on activation checkpointing"):
        assert_exact(tiny_model(), plain_batch(), cp=2, offload=True)
    with pytest.raises(ValueError, match="tile_tokens must be at least 0"):
        assert_exact(tiny_model(), plain_batch(), cp=2, tile_tokens=-1)


@pytest.mark.parametrize("kind", ["dbrx", "llama4_text"])  # a "Norm" with attention inside; tokens sorted by expert
def test_modules_that_need_all_tokens_stay_whole(kind):
    verdict, remark = checks.check(kind, tile_tokens=4)
    if verdict == "not built" and transformers.__version__ < "5.27":
        pytest.skip(f"this version cannot load a tiny {kind}: {remark}")
    assert verdict == "exact", remark
