"""The option `memory`, against the untouched model. tests/device/test_memory_budget.py holds it to its budget."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from ringspan.cli.arguments import parse_setting
from ringspan.errors import UnsupportedError
from ringspan.options import Options
from ringspan.planner.auto import feature, ladder
from ringspan.planner.auto.corrections import Correction
from ringspan_patches.model.on_ring import ring_of
from tests.support.breadth import slow
from tests.support.models import assert_same, mean, on_ring, packed_batch, plain_batch, step, tiny_model

RUNGS = 9  # of a model with two layers


@pytest.fixture
def on_rungs(monkeypatch):
    """`on_rungs(model, numbers)` makes its next forwards take those rungs."""
    monkeypatch.setattr(ladder, "_TILE_TOKENS", (16, 8, 4))
    monkeypatch.setattr(feature.AutoMemory, "_choose", lambda self, *_: next(self.forced))
    return lambda model, numbers: setattr(auto_memory(model), "forced", iter(numbers))


def auto_memory(model):
    return ring_of(model.get_base_model() if hasattr(model, "peft_config") else model).find(feature.AutoMemory)


def with_own_checkpointing():
    model = tiny_model()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def with_a_hook():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))
    return model


def with_lora():
    return get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def with_experts():
    return tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)


@pytest.mark.parametrize(
    "make", [with_own_checkpointing, with_a_hook, *map(slow, [tiny_model, with_lora, with_experts])]
)
def test_every_rung_is_exact(make, on_rungs):
    model, batch = make(), packed_batch([29, 1, 9])

    def climb(model):
        on_rungs(model, range(RUNGS))
        results = [step(model, batch) for _ in range(RUNGS)]
        assert not auto_memory(model).rung.options.keep_attention  # that was the last
        return results

    for results in zip(*on_ring(model, 2, climb, memory="auto"), strict=True):
        assert_same(mean(results), step(model, batch))


def test_each_recompute_keeps_the_choice_of_its_forward(on_rungs):
    def loss(model):
        return sum(model(**plain_batch(1, 20 + seed, seed)).loss for seed in range(4))

    def play(model):
        on_rungs(model, [2, 7, 0, 4])
        return step(model, loss)

    assert_same(mean(on_ring(tiny_model(), 2, play, memory="auto")), step(tiny_model(), loss))


def test_the_choice_overrides_the_models_own_switch(on_rungs, monkeypatch):
    def layer_forwards(model):
        on_rungs(model, [0, 0, 1, 2])
        step(model, plain_batch())  # the first step also probes the model
        calls = []
        monkeypatch.setattr(torch, "rsqrt", lambda x: calls.append(x) or x.rsqrt())
        return [calls.clear() or (step(model, plain_batch()) and len(calls)) for _ in range(3)]

    monkeypatch.setattr("ringspan_patches.model.step.undeclared_modules", lambda *_: set())
    assert on_ring(with_own_checkpointing(), 1, layer_forwards, memory="auto") == [[5, 7, 9]]  # two norms in a layer


def test_longer_batches_climb_the_ladder_until_one_is_refused():
    def play(model):
        rungs = []
        for length in 16, 16, 800, 1800:
            step(model, plain_batch(1, length))
            rungs.append(auto_memory(model).rung.checkpointed)
        with pytest.raises(UnsupportedError, match=r"does not fit .* It needs cp=\d+") as refusal:
            model(**plain_batch(32, 500))
        return rungs, str(refusal.value), step(model, plain_batch())

    model = tiny_model(num_hidden_layers=6)
    (rungs, refusal, result), (other_rungs, other_refusal, other) = on_ring(model, 2, play, memory=0.005)
    assert (rungs, refusal) == (other_rungs, other_refusal)
    assert 0 == rungs[1] < rungs[2] < rungs[3]
    assert_same(mean([result, other]), step(model, plain_batch()))
    assert int(re.search(r"cp=(\d+)", refusal)[1]) > 2


def test_a_report_corrects_estimates_of_its_size():
    correction = Correction(caution=2)
    assert (correction.at_least(100), correction.at_most(100)) == pytest.approx((115, 200))
    correction.note(100, 300, is_exact=False)  # an old peak says nothing new
    assert correction.at_most(100) == 200
    correction.note(100, 130)
    correction.note(100, 110)
    assert [correction.at_most(size) for size in (50, 100, 1000)] == [80, 130, 1300]
    assert correction.at_least(1000) == 1030


@pytest.mark.parametrize("value", [0, -1.5, True, "40GB", float("nan"), float("inf")])
def test_a_bad_budget(value):
    with pytest.raises(ValueError, match='memory must be "auto" or a number of GiB'):
        Options(memory=value)


def test_what_it_cannot_serve_is_refused():
    assert Options.parse(dict([parse_setting("memory=40.5")])).memory == 40.5
    with pytest.raises(ValueError, match="chooses offload for each batch"):
        Options(memory="auto", offload=True)
    with pytest.raises(UnsupportedError, match="Sequential, which is not a decoder"):
        on_ring(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 1, print, memory="auto")
