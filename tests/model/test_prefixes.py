"""Rows that begin alike: the layers see each distinct token once, and the result is that of the whole rows."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, LlamaForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.models.llama.modeling_llama import LlamaMLP

import ringspan
from ringspan import RingError
from ringspan_patches.model import step as the_step
from ringspan_patches.model.head.logprobs import allow_without_a_ring
from ringspan_patches.model.on_ring import ring_of
from tests.model.test_hybrids import HYBRIDS, hybrid
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import assert_exact, assert_same, mean, on_ring, packed_batch, plain_batch, step, tiny_model
from tests.support.prefixes import GROUP, PAIR, TREE, distinct_tokens, shared_batch, shared_documents


@pytest.fixture
def computed(monkeypatch):
    """A list that gets the number of tokens on each rank, in each forward."""
    counts, run_layers = [], the_step.run_layers

    def counting(ring, step, shard, *rest):
        counts.append(shard.count)
        return run_layers(ring, step, shard, *rest)

    monkeypatch.setattr(the_step, "run_layers", counting)
    return counts


@pytest.mark.parametrize(
    ("words", "batch", "cp"),
    [
        (PAIR, shared_batch(PAIR, train_on_prompt=False), 2),
        (GROUP, shared_batch(GROUP, "left"), 3),
        (TREE, shared_batch(TREE), 4),
        (TREE, shared_documents(TREE), 3),
        (["PA", "PA", "P", "PA"], shared_batch(["PA", "PA", "P", "PA"]), 2),
        (["A", "A"], shared_batch(["A", "A"]), 12),  # some ranks get no token
        slow(TREE, shared_batch(TREE, "left"), 1),
    ],
)
def test_the_stock_loss(computed, words, batch, cp):
    assert_exact(tiny_model(), batch, cp)
    assert sum(computed) == distinct_tokens(words)


def test_packed_rows_share_whatever_the_batch_before_did(computed):
    batches = packed_batch([20, 30]), shared_documents(TREE), shared_documents(TREE)
    on_ring(tiny_model(), 1, lambda model: [model(**batch) for batch in batches])
    assert computed == [50, distinct_tokens(TREE), distinct_tokens(TREE)]


def test_each_row_keeps_its_own_labels(computed):
    batch = shared_batch(GROUP)
    batch["labels"][0, :10], batch["labels"][1, 5:15] = -100, 7
    assert_exact(tiny_model(), batch, 2)
    assert sum(computed) == distinct_tokens(GROUP)


def test_token_logprobs_of_a_chosen_and_a_rejected_answer(computed):
    model = tiny_model()
    allow_without_a_ring(model)
    weights = torch.rand(2, shared_batch(PAIR)["input_ids"].shape[1] - 1)

    def loss(model):
        chosen, rejected = (ringspan.token_logprobs(model, **shared_batch(PAIR)) * weights).sum(1)
        return -logsigmoid(0.1 * (chosen - rejected))

    results = on_ring(tiny_model(), 3, lambda model: step(model, loss))
    assert_same(mean(results), step(model, loss))
    assert sum(computed) == distinct_tokens(PAIR)


def test_padding_on_both_sides_and_inside(computed):
    """As TRL builds a GRPO batch: prompts padded on the left, and completions on the right. A tool's call is masked."""
    prompts, completions = shared_batch(["P", "P", "QA", "QA"], "left"), shared_batch(["B", "C", "BD", "E"])
    batch = {name: torch.cat([prompts[name], completions[name]], dim=1) for name in completions}
    batch["attention_mask"][2:, 10:12], batch["labels"][2:, 10:13] = 0, -100
    assert_exact(tiny_model("mistral", sliding_window=9), batch, 3)
    assert sum(computed) == distinct_tokens(["PB", "PC", "QABD", "QAE"]) - 2


def test_equal_tokens_at_other_positions_are_not_shared(computed):
    batch = shared_batch(["PA", "PAB"], "left")
    del batch["position_ids"]
    assert_exact(tiny_model("gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0), batch, 2)
    assert sum(computed) == batch["attention_mask"].sum()


@pytest.mark.parametrize("outputs", ["whole", "sharded"])
def test_a_loss_on_logits_and_hidden_states(computed, outputs):
    batch = shared_batch(TREE)
    labels, weights = batch.pop("labels"), torch.rand(batch["input_ids"].shape) * batch["attention_mask"]

    def loss(model):
        result = model(**batch, output_hidden_states=True)
        smoothed = cross_entropy(result.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)
        return smoothed + (result.hidden_states[1].square().mean(-1) * weights).mean()

    assert_exact(tiny_model(), loss, 3, outputs=outputs, skip_padding=True)
    assert sum(computed) == distinct_tokens(TREE)


def test_a_reward_model(computed):
    batch = shared_batch(GROUP) | {"labels": torch.tensor([0, 1, 1, 0])}
    assert_exact(tiny_model("llama", AutoModelForSequenceClassification), batch, 2)
    assert sum(computed) == distinct_tokens(GROUP)


LLAMA_4 = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 8}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}),
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}),
        slow("gemma2", {"attn_logit_softcapping": 0.5, "sliding_window": 5}),
        slow("llama4_text", LLAMA_4 | {"floor_scale": 5, "attn_scale": 1.0}),
        slow("llama", {"max_position_embeddings": 20, "rope_parameters": DYNAMIC_ROPE}),
    ],
)
def test_families(computed, kind, config):
    assert_exact(tiny_model(kind, **config), shared_batch(TREE), 3)
    assert sum(computed) == distinct_tokens(TREE)


@pytest.mark.parametrize("kind", [kind if kind == "qwen3_5_text" else slow(kind) for kind in HYBRIDS])
def test_hybrids(computed, kind):
    assert_exact(hybrid(kind), shared_batch(TREE), 2)
    assert sum(computed) == distinct_tokens(TREE)


@pytest.mark.parametrize(
    "options",
    [{"tile_tokens": 8, "offload": True}, slow({"head_parallel": 2}), slow({"route": "neighbour"})],
)
def test_an_adapter_with_checkpointing(computed, options):
    model = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model, shared_batch(TREE), 4, **options)
    assert sum(computed) == distinct_tokens(TREE)


@pytest.mark.slow
def test_an_adapter_on_stacked_experts(computed):
    pytest.importorskip("peft", "0.18")
    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=stacked, init_lora_weights=False)
    model = get_peft_model(tiny_model("mixtral"), adapters)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model, shared_batch(TREE), 3)
    assert sum(computed) == distinct_tokens(TREE)


@pytest.mark.parametrize(
    "kind", ["qwen2_vl", slow("gemma3"), slow("llava"), slow("qwen3_vl"), "idefics3", slow("kimi_k25")]
)
def test_a_model_for_images_shares_text(computed, kind):
    assert_exact(media_model(kind), shared_batch(PAIR), 2)
    assert sum(computed) == distinct_tokens(PAIR)


@pytest.mark.parametrize("kind", ["llava", slow("gemma3"), slow("qwen3_vl")])
def test_equal_placeholders_stand_for_different_images(kind):
    model = media_model(kind)
    batch = media_batch(model, images=[2, 2], rows=2)
    batch["input_ids"][1], batch["labels"][1] = batch["input_ids"][0], batch["labels"][0]
    assert_exact(model, batch, 2)


def test_embeddings_that_a_hook_makes_differ_by_row():
    model = media_model("idefics3")  # its encoders run whole, so the hook sees whole rows
    model.get_input_embeddings().register_forward_hook(lambda _, __, x: x + torch.arange(len(x))[:, None, None])
    assert_exact(model, shared_batch(PAIR), 2)


def test_undeclared_code_sees_each_row_in_full():
    for change in with_own_layer, with_backward_hook:
        assert_exact(change(tiny_model()), shared_batch(PAIR), 2)


def test_the_option_turns_it_off(computed):
    assert_exact(tiny_model(), batch := shared_batch(GROUP), 2, share_prefixes=False)
    assert sum(computed) == batch["attention_mask"].sum()


def test_a_short_prefix_is_not_worth_sharing(computed):
    batch = plain_batch(3, 60)
    batch["input_ids"][:, :8] = 5
    assert_exact(tiny_model(), batch, 2)
    assert sum(computed) == 180


def test_equal_vectors_each_get_their_gradient():
    model, batch = tiny_model(), shared_batch(PAIR)
    vectors = model.get_input_embeddings()(batch.pop("input_ids")).detach()

    def gradient(model):
        leaf = vectors.clone().requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=leaf, **batch).loss, leaf)[0]

    torch.testing.assert_close(on_ring(model, 2, gradient)[0], gradient(model))


def with_neftune(model):
    model.get_input_embeddings().neftune_noise_alpha = 5.0
    model.get_input_embeddings().register_forward_hook(neftune_post_forward_hook)
    return model


class OwnMLP(LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_layer(model):
    model.model.layers[1].mlp.__class__ = OwnMLP
    return model


def with_backward_hook(model):
    model.model.norm.register_full_backward_pre_hook(lambda _, grads: (grads[0].clamp(-0.01, 0.01),))
    return model


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_model(attention_dropout=0.1), r"layers\.0\.self_attn has dropout"),
        (lambda: get_peft_model(tiny_model(), LoraConfig(lora_dropout=0.1)), "lora_dropout.default has dropout"),
        (lambda: with_neftune(tiny_model()), "embed_tokens has dropout or noise"),
        (lambda: tiny_model("bert", AutoModelForMaskedLM, **NO_DROPOUT), "attends to the tokens after it"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*hook", "ignore:.*a way of its own")
def test_rows_that_would_differ_run_unshared(computed, make, reason):
    batch = shared_batch(PAIR)
    with pytest.warns(UserWarning, match=reason):
        on_ring(make(), 2, lambda model: model(**batch))
    assert sum(computed) == batch["attention_mask"].sum()


@pytest.mark.filterwarnings("ignore:Sequences of this batch")
def test_a_model_with_dropout_shares_in_evaluation(computed):
    batch = shared_batch(PAIR)
    on_ring(tiny_model(attention_dropout=0.1), 2, lambda model: [model.train(mode)(**batch) for mode in (True, False)])
    assert sum(computed) == batch["attention_mask"].sum() + distinct_tokens(PAIR)


@pytest.mark.filterwarnings("ignore:.*hook", "ignore:Sequences of this batch")
@pytest.mark.parametrize("training", [True, False])
def test_a_noisy_hook_ends_the_sharing(training):
    ids = shared_batch(["P", "P"])["input_ids"]

    def play(model):
        model.train(training)(ids)
        model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden + torch.randn_like(hidden))
        return model(ids).logits

    first, second = on_ring(tiny_model(), 2, play)[0]
    assert not first.isclose(second).all(-1).any()


def test_a_subclass_with_a_term_of_its_own(computed):
    class WithZLoss(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            result = super().forward(input_ids, attention_mask, labels=labels)
            result.loss = result.loss + (result.logits.logsumexp(-1).square() * attention_mask).mean()
            return result

    model = tiny_model()
    model.__class__ = WithZLoss
    assert_exact(model, shared_batch(TREE), 2, skip_padding=True)
    assert sum(computed) == distinct_tokens(TREE)


def test_ranks_with_different_prefixes_all_stop():
    def play(model):
        batch = shared_batch(["PA", "PA" if ring_of(model).transport.rank else "QA"])
        with pytest.raises(RingError, match="input_ids"):
            model(**batch)

    on_ring(tiny_model(), 2, play)
