"""What sets model families apart is exact, or refused with the layer's name."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    masking_utils,
)
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.models.llama import modeling_llama

import ringspan
from ringspan import UnsupportedError
from tests.support.breadth import slow
from tests.support.models import (
    assert_exact,
    assert_same,
    on_ring,
    packed_batch,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
)
from tests.sweep import checks as sweep

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "classifier_dropout": 0.0}


@pytest.mark.parametrize("window", [3, slow(8), 9, slow(40)])
@pytest.mark.parametrize(
    ("kind", "layers"), [("mistral", {}), ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]})]
)
def test_windows(kind, layers, window):
    assert_exact(tiny_model(kind, sliding_window=window, **layers), plain_batch(1, 64), 4)


def test_sinks():
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, sliding_window=9)
    for layer in model.model.layers:
        torch.nn.init.constant_(layer.self_attn.sinks, 2.0)
    assert_exact(model, plain_batch(1, 64), 4)


def test_softcap_and_custom_scale():
    model = tiny_model("gemma2", attn_logit_softcapping=0.5, query_pre_attn_scalar=3, sliding_window=9)
    assert_exact(model, plain_batch(1, 64), 4)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 60,
        },
    ],
)
def test_rope_that_depends_on_the_whole_row(rope):
    model = tiny_model(max_position_embeddings=40, rope_parameters=rope | {"rope_theta": 100.0})
    assert_exact(model, plain_batch(1, 64), 4)


@pytest.mark.parametrize("batch", [plain_batch(1, 50), packed_batch([13, 37]), padded_batch([21, 50], "left")])
def test_llama4_chunks_and_temperature(batch):
    sizes = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    assert_exact(tiny_model("llama4_text", attention_chunk_size=8, floor_scale=5, attn_scale=1.0, **sizes), batch, 3)


def test_moe_auxiliary_loss():
    model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    batch = padded_batch([64, 30], "right")
    batch["input_ids"][0, :32] = 7
    assert_exact(model, batch, 4)
    assert_exact(model, lambda model: model(**batch).aux_loss, 4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", NO_DROPOUT),
        ("roberta", NO_DROPOUT),
        ("modernbert", {"local_attention": 10, "cls_token_id": 1, "sep_token_id": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*a way of its own")
def test_encoders(kind, settings):
    assert_exact(tiny_model(kind, AutoModelForMaskedLM, **settings), padded_batch([11, 40], "right"), 3)


@pytest.mark.parametrize("cp", [slow(2), 3])
@pytest.mark.parametrize(("kind", "side"), [("llama", "left"), ("llama", "right"), ("bert", "right")])
def test_classification_heads(kind, side, cp):
    batch = padded_batch([11, 40, 23], side)
    model = tiny_model(kind, AutoModelForSequenceClassification, num_labels=3, **NO_DROPOUT)
    assert_exact(model, batch | {"labels": torch.tensor([0, 2, 1])}, cp)
    model = tiny_model(kind, AutoModelForTokenClassification, num_labels=3, **NO_DROPOUT)
    assert_exact(model, batch | {"labels": batch["labels"].clamp(max=2)}, cp)


def check_dropout():
    mesh, batch = ringspan.init_mesh(cp=2), plain_batch()
    results, masks = [], []
    for checkpointing, keep in (False, True), (True, True), (True, False):
        model = tiny_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.5)
        if checkpointing:
            model.gradient_checkpointing_enable()
        ringspan.parallelize(model, mesh, "ddp", keep_attention=keep)
        model.transformer.drop.register_forward_hook(ringspan.declare(lambda _, __, out: masks.append(out == 0)))
        results.append(step(model, batch))
        assert_same(results[-1], results[0])
    assert step(model, batch)["loss"] != results[0]["loss"]
    return masks[-1], torch.rand(())


def test_dropout_survives_recompute_and_differs_between_ranks(ranks):
    (first_mask, first_draw), (second_mask, second_draw) = ranks(2, check_dropout)
    assert (first_mask != second_mask).float().mean() > 0.4
    assert first_draw == second_draw  # what a random collator would draw next


def assert_refused(model, reason, batch=None):
    with pytest.raises(UnsupportedError, match=reason):
        on_ring(model, 2, lambda sharded: sharded(**batch or plain_batch()))


def test_activated_lora_starts_where_it_does_in_one_process():
    batch = plain_batch(2)
    invocation = batch["input_ids"][0, 25:27].tolist()
    adapter = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, init_lora_weights=False)
    assert_exact(get_peft_model(tiny_model(), adapter), batch, 2)


def test_positions_past_a_learned_table_stop_every_rank():
    def play(model):
        with pytest.raises(ValueError, match="position 39, but wpe has learned only 36"):
            model(**plain_batch())

    on_ring(tiny_model("gpt2", max_position_embeddings=36), 4, play)


def test_neftune_noise_keeps_its_size():
    model, batch = tiny_model(), plain_batch(1, 256)
    embeddings = model.get_input_embeddings()
    embeddings.weight.data.zero_()
    embeddings.neftune_noise_alpha = 5.0
    embeddings.register_forward_hook(neftune_post_forward_hook)

    def noise(model):
        return model(**batch, output_hidden_states=True).hidden_states[0].std().item()

    assert on_ring(model, 4, noise)[0] == pytest.approx(noise(model), rel=0.05)


def test_an_unknown_keyword_is_refused_by_name():
    assert_refused(tiny_model(), r"layers\.0\.self_attn.*'tilt'", plain_batch() | {"tilt": 0.5})


def test_an_unknown_mask_overlay(monkeypatch):
    def first_token(batch, head, query, key):
        return key == 0

    def create(**inputs):
        return masking_utils.create_causal_mask(**inputs, or_mask_function=first_token)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", create)
    assert_exact(tiny_model("llama", attention="sdpa"), packed_batch([13, 27]), 3)


class Centring(torch.nn.Module):
    """Mixes tokens with a weight that is still zero, on a tensor whose rows are not hidden states."""

    def forward(self, x):
        return x + 0 * x.mean(2, keepdim=True)


def test_mixing_inside_an_attention_layer():
    model = tiny_model("qwen3")
    model.model.layers[1].self_attn.k_norm = Centring()
    model.model.layers[1].self_attn.k_norm.register_forward_pre_hook(lambda _, args: args[0].transpose(1, 2))
    model.model.layers[1].self_attn.k_norm.register_forward_hook(lambda _, __, out: out.transpose(1, 2))
    assert_exact(model, plain_batch(), 2)


def test_a_refused_family():
    verdict, remark = sweep.check("reformer")
    assert verdict == "refused" and "reversible layers" in remark


@pytest.mark.parametrize(
    "kind",
    [
        *("deepseek_v3", "phimoe", "nemotron", "openai-gpt", "umt5/seq2seq"),
        *map(slow, ["stablelm", "cohere", "qwen3_moe", "florence2", "rwkv", "SD3Transformer2DModel/diffusers"]),
    ],
)
def test_a_sample_of_the_sweep(kind):
    assert sweep.check(kind)[0] == "exact"


@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
@pytest.mark.parametrize("kind", ["bloom", slow("bart"), slow("doge"), slow("gpt_neo")])
def test_stock_code_that_would_be_wrong_on_a_shard_takes_the_general_path(kind):
    assert sweep.check(kind)[0] == "exact"


def test_a_pooler_that_is_written_out_in_the_forward():
    model = tiny_model("albert", AutoModelForSequenceClassification, embedding_size=16, classifier_dropout_prob=0.0)
    assert_exact(model, {"input_ids": plain_batch(3)["input_ids"], "labels": torch.tensor([0, 1, 1])}, 2)
