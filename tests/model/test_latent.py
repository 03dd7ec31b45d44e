"""Latent attention sends its latent where that is exact and cheaper, and else its K and V."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from ringspan.attention.transfers import Traffic
from ringspan.costs.hardware import GPUS, LINKS, Hardware
from ringspan.costs.latent import LatentLayer, RankLoad
from ringspan.options import Options
from ringspan_patches.model.on_ring import ring_of
from tests.support.breadth import slow
from tests.support.latent import HEADS, LATENT, ROTARY, latent_model
from tests.support.models import assert_exact, assert_same, mean, on_ring, packed_batch, padded_batch, plain_batch, step
from tests.support.prefixes import TREE, shared_batch

SMALL, EXPANDED = {LATENT + ROTARY}, {HEADS * (8 + ROTARY + 6)}


@pytest.fixture
def sent(monkeypatch):
    """A set that gets the numbers for each token in what the ring sends."""
    widths, begin = set(), Traffic.__init__

    def recording(traffic, timetable, transport, k, v):
        widths.add(k.shape[2:].numel() + v.shape[2:].numel())
        begin(traffic, timetable, transport, k, v)

    monkeypatch.setattr(Traffic, "__init__", recording)
    return widths


@pytest.mark.parametrize(
    ("batch", "cp", "options"),
    [
        (plain_batch(1, 61), 4, {}),
        (packed_batch([1, 2, 9, 52]), 4, {"head_parallel": 2, "tile_kv_heads": 3}),
        slow(padded_batch([11, 64], "left"), 3, {"route": "neighbour"}),
        slow(plain_batch(1, 300), 2, {"kernel": "tiled"}),
        slow(shared_batch(TREE), 6, {}),
        slow(plain_batch(1, 5), 8, {}),  # some ranks get no token
    ],
)
def test_the_latent_travels(sent, batch, cp, options):
    assert_exact(latent_model(), batch, cp, **options)
    assert sent == SMALL


EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize("kind", [slow(kind) for kind in ["deepseek_v2", "glm4_moe_lite", "minicpm3", "youtu", "axk1"]])
def test_families(sent, kind):
    assert_exact(latent_model(kind, **EXPERTS), plain_batch(1, 61), 3)
    assert sent == SMALL


@pytest.mark.slow
def test_a_layer_with_two_attentions(sent):
    experts = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 8}
    assert_exact(latent_model("longcat_flash", num_layers=1, ffn_hidden_size=48, **experts), plain_batch(1, 61), 3)
    assert sent == SMALL


@pytest.mark.slow
def test_a_copy_expands_with_its_own_weights(sent):
    model, batch = latent_model(), plain_batch(1, 61)

    def play(model):
        step(model, batch)
        copied = copy.deepcopy(model)
        torch.nn.init.zeros_(model.model.layers[0].self_attn.kv_b_proj.weight)
        return step(copied, batch)

    assert_same(mean(on_ring(model, 2, play)), step(model, batch))
    assert sent == SMALL


def adapted(**settings):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(latent_model(), config)


@pytest.mark.parametrize(
    ("settings", "reentrant", "options"),
    [
        ({}, False, {"offload": True}),
        slow({"use_dora": True}, True, {"keep_attention": False}),
        slow({"exclude_modules": ["kv_b_proj"]}, False, {}),
    ],
)
def test_adapters_under_checkpointing(sent, settings, reentrant, options):
    model = adapted(**settings)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, plain_batch(1, 61), 3, **options)
    assert sent == SMALL


class ScaledKeys(DeepseekV3Attention):
    def expand_kv(self, latent, rotary_key):
        k, v = super().expand_kv(latent, rotary_key)
        return k.tanh(), v


def with_own_expansion():
    model = latent_model()
    model.model.layers[1].self_attn.__class__ = ScaledKeys
    return model


def with_hook():
    model = latent_model()
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, __, kv: kv.tanh())
    return model


class RoundingItsInput(torch.Tensor):
    """As a weight does that torchao has quantized along with the activations."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        x, weight, _ = args
        return function(x + ((4 * x).round() / 4 - x).detach(), weight.as_subclass(torch.Tensor))

    def new_empty(self, *args, **kwargs):  # for `copy.deepcopy`
        return super().new_empty(*args, **kwargs).as_subclass(type(self))


def with_quantized_weight():
    model = latent_model()
    expansion = model.model.layers[1].self_attn.kv_b_proj
    expansion.weight = torch.nn.Parameter(expansion.weight.data.as_subclass(RoundingItsInput), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (with_quantized_weight, "one matrix"),
        slow(lambda: adapted(lora_bias=True), "one matrix"),
        slow(
            lambda: get_peft_model(latent_model(), IA3Config(target_modules=["kv_b_proj"], feedforward_modules=[])),
            "one matrix",
        ),
    ],
)
def test_an_expansion_that_may_be_no_matrix_runs_as_it_is(sent, make, cause):
    with pytest.warns(UserWarning, match=f"full K and V.*self_attn: .*{cause}"):
        assert_exact(make(), plain_batch(1, 61), 2)
    assert sent == EXPANDED


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The ring sends full")
def test_an_expansion_that_is_wrapped_after_a_step():
    batch = plain_batch(1, 61)

    def loss(model):
        model(**batch)
        layer = model.model.layers[1].self_attn
        layer.expand_kv = lambda *args, stock=layer.expand_kv: [x.tanh() for x in stock(*args)]
        return model(**batch).loss

    assert_exact(latent_model(), loss, 2)


def test_dropout_in_the_expansion_is_drawn_once_for_each_token(sent):
    with pytest.warns(UserWarning, match="lora_dropout=0"):
        on_ring(adapted(lora_dropout=0.1), 2, lambda model: model(**plain_batch(1, 61)))
    assert sent == EXPANDED


@pytest.mark.filterwarnings("ignore:The forward hook", "ignore:The ring sends full")
def test_a_hook_on_one_rank_between_a_forward_and_its_backward():
    model, batch = latent_model(), plain_batch(1, 61)
    model.gradient_checkpointing_enable()

    def two_forwards(model):
        first, expansion = model(**batch).loss, model.model.layers[0].self_attn.kv_b_proj
        if (ring := ring_of(model)) and ring.transport.rank == 1:
            expansion.register_forward_hook(lambda *_: None)
        return first + model(**batch).loss

    assert_exact(model, two_forwards, 2)


@pytest.mark.slow
def test_bf16_is_as_close_as_in_one_process(sent):
    model, batch = adapted(), plain_batch(1, 200)

    def in_bf16(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    exact = step(model, batch)
    ours, plain = mean(on_ring(model, 4, lambda model: step(model, in_bf16))), step(model, in_bf16)
    errors = [sum((result[name] - exact[name]).square().sum() for name in exact).sqrt() for result in (ours, plain)]
    assert errors[0] <= 1.5 * errors[1]
    assert sent == SMALL


@pytest.mark.parametrize(
    ("tokens", "link", "options", "sends_latent"),
    [
        (8192, "ib400", {}, True),  # bytes bind
        (8192, "nvlink4", {}, False),  # transfers hide behind the kernels, and expanding costs time
        (262144, "nvlink4", {}, True),  # expanding costs next to nothing, and saves memory
        (8192, "ib400", {"tile_kv_heads": 1}, False),  # each of 128 passes would send the latent
    ],
)
def test_the_cost_model_at_deepseek_v3s_size(tokens, link, options, sends_latent):
    layer, cp = LatentLayer(heads=128, latent_dim=512, rotary_dim=64, key_dim=192, value_dim=128), 8
    assert [layer.numbers_sent(Options(), latent) for latent in (True, False)] == [576, 40960]
    load = RankLoad(tokens, pairs=cp * tokens**2 / 2, fetched=(cp - 1) * tokens)
    assert layer.sends_latent(load, Hardware(GPUS["h100"], 0, LINKS[link]), cp, Options(**options)) == sends_latent


@pytest.mark.slow
def test_a_latent_without_a_rotary_key(sent):
    assert_exact(latent_model(qk_rope_head_dim=0, head_dim=0), plain_batch(1, 61), 3)


@pytest.mark.parametrize("make", [with_hook, with_own_expansion])
def test_undeclared_code_in_the_expansion_runs_as_it_is(make):
    assert_exact(make(), shared_batch(TREE), 2)
