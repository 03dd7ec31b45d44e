"""The tiled loss, with several tiles on each rank, against the untouched model."""

import copy
from types import MethodType

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, linear
from transformers.modeling_outputs import CausalLMOutputWithPast

import ringspan
from ringspan.nn.intercept import plain_method
from ringspan.nn.loss import tiled_logprobs, tiled_loss
from ringspan.nn.tiling import in_tiles
from tests.support.models import assert_exact, on_ring, padded_batch, plain_batch, step, tiny_model
from tests.support.watching import tokens_in_linear_layers


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("ringspan.nn.loss.tile_size", lambda width: 7)


def with_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.randn(model.config.vocab_size))
    return model


def with_lora(model, **settings):
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **settings))


HEADS = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "bias": lambda: with_bias(tiny_model()),
    "scale": lambda: tiny_model("granite", logits_scaling=3.0),
    "softcap": lambda: tiny_model("gemma2", final_logit_softcapping=1.5),
    "lora": lambda: with_lora(tiny_model(), target_modules=["lm_head", "v_proj"]),
    "dora": lambda: with_lora(tiny_model(), target_modules=["lm_head"], use_dora=True),
    "frozen": lambda: with_lora(tiny_model(), target_modules=["v_proj"]),
    "layers": lambda: tiny_model("bert", is_decoder=True, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
}


@pytest.mark.parametrize("head", HEADS)
def test_heads_are_exact_under_later_scaling(head):
    batch = plain_batch(2, 31)
    batch["labels"][0, 3:17] = -100
    assert_exact(HEADS[head](), lambda model: 37 * model(**batch).loss.square(), cp=2)


def test_the_head_never_sees_more_than_a_tile():
    def tokens_seen(model):
        with tokens_in_linear_layers() as seen:
            step(model, plain_batch(1, 60))
        return max(seen)

    assert on_ring(tiny_model(), 2, tokens_seen) == [7, 7]


def test_a_hook_on_the_weight_sees_one_whole_gradient():
    def loss(model):
        model.lm_head.weight.register_hook(lambda grad: 3 * grad)
        return model(**plain_batch()).loss

    assert_exact(tiny_model(), loss, cp=2)


def test_token_logprobs_are_summed_over_the_ring_before_the_sigmoid():
    batch = padded_batch([37, 22], "right")
    ids, mask = batch["input_ids"], batch["attention_mask"]

    def preference(logprobs):
        chosen, rejected = logprobs.sum(1)
        return -torch.nn.functional.logsigmoid(0.01 * (chosen - rejected))

    def plain(model):
        logprobs = model(input_ids=ids, attention_mask=mask).logits[:, :-1].log_softmax(-1)
        return preference(logprobs.gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:])

    def tiled(model):
        return preference(ringspan.token_logprobs(model, input_ids=ids, attention_mask=mask))

    assert_exact(HEADS["softcap"](), tiled, cp=3, reference=plain)


def test_many_bf16_tiles_are_as_accurate_as_one():
    torch.manual_seed(0)
    hidden, targets = torch.randn(2100, 16).bfloat16() + 1, torch.randint(5, (2100,))
    head = torch.nn.Linear(16, 50).bfloat16()

    def gradient(head, loss):
        return torch.autograd.grad(loss(head), head.weight)[0].double()

    exact = gradient(copy.deepcopy(head).double(), lambda head: cross_entropy(head(hidden.double()), targets))
    whole = gradient(head, lambda head: cross_entropy(head(hidden).float(), targets))
    for loss in (
        lambda head: -tiled_logprobs(head, hidden, targets).mean(),
        lambda head: tiled_loss(head, hidden, targets, torch.tensor(2100)),
    ):
        assert (gradient(head, loss) - exact).norm() <= 1.5 * (whole - exact).norm()


def test_fp16_gradients_get_the_loss_scale_before_they_can_underflow():
    torch.manual_seed(0)
    hidden, targets, head = torch.randn(20, 16), torch.randint(50, (20,)), torch.nn.Linear(16, 50)
    (exact,) = torch.autograd.grad(cross_entropy(head(hidden), targets, reduction="sum"), head.weight)
    with torch.autocast("cpu", torch.float16):
        loss = tiled_loss(head, hidden, targets, torch.tensor(2**24))
    (tiled,) = torch.autograd.grad(loss * 2**24, head.weight)
    assert (tiled - exact).norm() <= 2e-3 * exact.norm()


def test_the_loss_runs_each_token_through_the_head_once():
    hidden, head, sizes = torch.randn(20, 16), torch.nn.Linear(16, 50), []
    head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    tiled_loss(head, hidden, torch.randint(50, (20,)), torch.tensor(20)).backward()
    assert sizes == [1, 7, 7, 6]  # the single token finds the weights


def test_dropout_draws_the_same_in_the_backward():
    x = torch.ones(40, 8, requires_grad=True)
    result = in_tiles(torch.nn.Dropout(0.5), [x], size=7)
    state = torch.get_rng_state()
    result.sum().backward()
    assert x.grad.equal(result) and not result[:7].equal(result[7:14])
    assert torch.get_rng_state().equal(state)


def fused_forward(self, input_ids=None, labels=None, **kwargs):
    """The loss comes straight from the head's weight, and there are no logits."""
    logits = linear(self.model(input_ids=input_ids, **kwargs)[0], self.lm_head.weight)
    return CausalLMOutputWithPast(loss=cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1))


def test_an_unknown_fused_loss_gets_the_whole_batch():
    model = tiny_model()
    model.forward = MethodType(fused_forward, model)
    with pytest.warns(UserWarning, match="computes its loss in a way of its own"):
        assert_exact(model, padded_batch([24, 12], "right"), cp=3)


def test_autocast_as_accelerate_applies_it_ends_with_the_forward():
    def play(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(plain_method(model))
        model(**plain_batch()).loss.backward()
        return torch.is_autocast_enabled("cpu")

    assert on_ring(tiny_model(), 2, play) == [False, False]
