"""Models as users hold them: subclassed, hooked, adapted and changed on the way."""

import copy
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy, kl_div
from transformers import LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

from ringspan import UnsupportedError
from tests.support.models import (
    TINY,
    VOCABULARY,
    assert_exact,
    assert_same,
    mean,
    on_ring,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
)
from tests.support.watching import tokens_in_linear_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*(The result is exact, but|sees only)")


def subclassed(cls):
    base = tiny_model()
    model = cls(base.config)
    model.load_state_dict(base.state_dict(), strict=False)
    return model.train()


def assert_exact_in_turn(model, *steps, cp=2, **options):
    """Each of `steps` may change the model before it gives a loss."""
    results = on_ring(model, cp, lambda sharded: [step(sharded, each) for each in steps], **options)
    for each, *result in zip(steps, *results, strict=True):
        assert_same(mean(result), step(model, each))


def head_tokens(model, batch):
    def most(sharded):
        with tokens_in_linear_layers() as tokens:
            step(sharded, batch)
        return max(tokens)

    return on_ring(model, 2, most)[0]


class WithValueHead(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = nn.Linear(config.hidden_size, 1)

    def forward(self, input_ids=None, labels=None, returns=None, attention_mask=None, **kwargs):
        hidden = self.model(input_ids, attention_mask, **kwargs).last_hidden_state
        loss = self.loss_function(self.lm_head(hidden), labels, VOCABULARY)
        if returns is not None:
            errors = (self.value(hidden)[..., 0] - returns).square()
            loss = loss + (errors if attention_mask is None else errors * attention_mask).mean()
        return type("Output", (), {"loss": loss})


class Distilled(LlamaForCausalLM):
    def forward(self, teacher=None, **kwargs):
        outputs = super().forward(**kwargs)
        if teacher is not None:
            outputs.loss = outputs.loss + kl_div(outputs.logits.log_softmax(-1), teacher, reduction="batchmean")
        return outputs


class WithLaterTerms(LlamaForCausalLM):
    z_loss = second_token = 0.0

    def forward(self, input_ids=None, labels=None, **kwargs):
        outputs = super().forward(input_ids, labels=labels, **kwargs)
        if self.z_loss:
            outputs.loss = outputs.loss + self.z_loss * outputs.logits.logsumexp(-1).square().mean()
        if self.second_token:
            outputs.loss = outputs.loss + cross_entropy(outputs.logits[:, :-2].flatten(0, 1), labels[:, 2:].flatten())
        return outputs


@pytest.mark.parametrize("batch", [plain_batch(2, 21), padded_batch([21, 8], "right")], ids=["plain", "padded"])
def test_a_value_head_with_targets_in_its_own_keyword(batch):
    with pytest.warns(UserWarning, match="WithValueHead computes its loss in a way of its own"):
        assert_exact(subclassed(WithValueHead), batch | {"returns": torch.randn(2, 21)}, cp=3)


def test_a_term_that_comes_with_a_keyword():
    teacher = torch.randn(1, 40, VOCABULARY).softmax(-1)
    assert_exact_in_turn(subclassed(Distilled), plain_batch(), plain_batch() | {"teacher": teacher})


@pytest.mark.parametrize("term", ["z_loss", "second_token"])
def test_a_term_that_is_switched_on_at_the_second_step(term):
    def switched_on(model):
        setattr(model, term, 0.1)
        return model(**plain_batch()).loss

    assert_exact_in_turn(subclassed(WithLaterTerms), plain_batch(), switched_on)


def test_a_loss_function_that_is_replaced_at_the_second_step():
    def smoothed(logits, labels, vocab_size, **_):
        return ForCausalLMLoss(logits, labels, vocab_size) + logits.square().mean()

    def replaced(model):
        model.loss_function = smoothed
        return model(**plain_batch()).loss

    assert_exact_in_turn(tiny_model(), plain_batch(), replaced)


def test_a_subclass_keeps_the_tiles_unless_it_has_its_own_forward():
    class Described(LlamaForCausalLM):
        def describe(self):
            return "mine"

    assert head_tokens(subclassed(Described), plain_batch()) <= 20
    assert head_tokens(subclassed(WithLaterTerms), plain_batch()) == 40


@pytest.mark.parametrize("name", ["model", "lm_head"])
def test_a_hook_whose_tensor_enters_the_loss(name):
    def with_hook(model):
        taken = []
        with model.get_submodule(name).register_forward_hook(lambda _, __, output: taken.append(output[0])):
            loss = model(**plain_batch()).loss
        return loss + taken[-1].diff(dim=-2).square().mean()

    assert_exact_in_turn(tiny_model(), plain_batch(), with_hook, plain_batch(seed=1))


def test_a_hook_that_changes_the_logits_by_their_place():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.linspace(0.5, 2, 40)[:, None])
    assert_exact(model, plain_batch(), cp=2)


def test_no_target_gives_zero_gradients_beside_a_hook_too():
    model, batch = tiny_model(), plain_batch() | {"labels": torch.full((1, 40), -100)}
    model.lm_head.register_forward_hook(lambda *_: None)
    for result in on_ring(model, 2, lambda sharded: step(sharded, batch)):
        assert len(result) > 1 and not any(value.any() for value in result.values())


def test_lora_on_stacked_experts_with_tiles():
    pytest.importorskip("peft", "0.18")
    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = LoraConfig(r=4, target_modules=[], target_parameters=stacked, init_lora_weights=False)
    assert_exact(get_peft_model(tiny_model("mixtral"), adapters), plain_batch(), cp=2, tile_tokens=8)


@pytest.mark.parametrize("change", ["forward", "hook"])
def test_an_mlp_with_code_of_the_users_own_is_not_tiled(change):
    class CountingMLP(type(tiny_model().model.layers[0].mlp)):
        def forward(self, x):
            self.calls += 1  # which a second run in the backward would see
            return super().forward(x) * self.calls

    def first_call(model):
        model.model.layers[0].mlp.calls = 0
        return model(**plain_batch()).loss

    model = tiny_model()
    if change == "forward":
        model.model.layers[0].mlp.__class__ = CountingMLP
    else:
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    assert_exact(model, first_call, cp=2, tile_tokens=4)


def test_a_loaded_models_layers_stay_tiled_after_an_evaluation():
    def widest(model):
        step(model, plain_batch())  # the probe's rows are not tiled
        with tokens_in_linear_layers(TINY["intermediate_size"]) as tokens:
            step(model, plain_batch())
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            model.model.norm(torch.randn(1, 20, 32, requires_grad=True))
        return max(tokens), sum(x.numel() >= 20 * 32 for x in saved)

    assert on_ring(tiny_model("qwen3"), 2, widest, tile_tokens=4) == [(4, 1)] * 2  # a tiled norm keeps only its input


@pytest.mark.parametrize("window", [3, None])
def test_a_config_value_that_is_changed_after_the_first_step(window):
    def changed(model):
        model.config.sliding_window = window
        return model(**plain_batch()).loss

    assert_exact_in_turn(tiny_model("mistral", sliding_window=9), plain_batch(), changed)


def test_a_deep_copy_reads_its_own_config():
    def with_a_narrow_copy(model):
        twin = copy.deepcopy(model).requires_grad_(False)
        twin.config.sliding_window = 3
        return model(**plain_batch()).loss * twin(**plain_batch()).loss

    assert_exact_in_turn(tiny_model("mistral", sliding_window=9), plain_batch(), with_a_narrow_copy)


@pytest.mark.parametrize("masked", [False, True])
def test_a_z_loss_on_router_logits_may_include_the_padding(masked):
    batch = padded_batch([21, 8], "right")

    def loss(model):
        outputs = model(**batch, output_router_logits=True)
        squares = torch.stack(outputs.router_logits).logsumexp(-1).square()
        return outputs.loss + (squares * batch["attention_mask"].flatten() if masked else squares).mean()

    assert_exact(tiny_model("mixtral"), loss, cp=2)
    with nullcontext() if masked else pytest.raises(UnsupportedError, match="depends on outputs at padding"):
        assert_exact(tiny_model("mixtral"), loss, cp=2, skip_padding=True)
