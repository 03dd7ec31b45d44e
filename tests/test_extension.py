"""A separate package adds a recurrent family and a kernel through its entry points. CONTRIBUTING.md describes it."""

import shutil
import sys
import warnings
from importlib import import_module

import pytest
import torch
from torch import nn

import ringspan
from ringspan.families import Family, Layer, Recurrent, by_heads
from tests.support.files import ROOT, run_python
from tests.support.models import TINY, assert_exact, on_ring, padded_batch, plain_batch, shards_of, tiny_model
from tests.support.prefixes import GROUP, shared_batch


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source = shutil.copytree(ROOT / "tests/extension", tmp_path_factory.mktemp("source"), dirs_exist_ok=True)
    target = tmp_path_factory.mktemp("installed")
    code, output = run_python("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", target, source)
    assert code == 0, output
    return str(target)


def average_model(installed):
    """In a worker that has not looked for entry points yet."""
    sys.path.append(installed)
    modeling = import_module("gated_average.modeling")
    torch.manual_seed(0)
    return modeling.AverageForCausalLM(modeling.AverageConfig(**TINY)).train()


def last_shard(model, batch):
    def play(own):
        shards = shards_of(own)
        own(**batch)
        return shards[-1]

    return on_ring(model, 2, play)[0]


def check_training(installed):
    model = average_model(installed)
    warnings.simplefilter("error", ringspan.PerformanceWarning)  # so nothing is gathered, and the loss is tiled
    for cp in 2, 3:
        outcome = ringspan.verify(model, plain_batch(rows=3, length=41), cp=cp)
        assert outcome.exact and outcome.path == "fast"
    assert last_shard(model, plain_batch()).attention.kernel_names == {"example"}
    model.gradient_checkpointing_enable()
    assert ringspan.verify(model, padded_batch([37, 5, 20], "right")).exact


def check_capabilities(installed):
    model = average_model(installed)
    assert last_shard(model, shared_batch(GROUP)).shares_tokens
    assert_exact(model, shared_batch(GROUP), 3)

    with pytest.raises(ringspan.UnsupportedError, match=r"layers\.0\.mixer .*cannot decode"):
        on_ring(model, 2, lambda own: ringspan.generate(own, plain_batch()["input_ids"], max_new_tokens=1))

    # A bias fills the recurrence's state during the padding.
    mixer, batch = model.model.layers[0].mixer, padded_batch([17, 5, 12], "left")
    nn.init.normal_(mixer.in_proj.bias)
    with warnings.catch_warnings(action="error", category=ringspan.PerformanceWarning):
        outcome = ringspan.verify(model, batch)
    assert outcome.exact and outcome.path == "fast"

    kernels = {"moving_average": by_heads(["x", "gate"], ["decay"])}
    ringspan.register_family(Family(layers={type(mixer): Recurrent(kernels)}))
    outcome = ringspan.verify(model, batch)
    assert outcome.exact and 'AverageMixer does not declare the capability "padding"' in str(outcome)


def check_a_wrong_declaration(installed):
    model = average_model(installed)
    mixer = type(model.model.layers[0].mixer)
    ringspan.register_family(Family(layers={mixer: Recurrent({"moving_mean": by_heads(["x"])})}))
    with pytest.raises(ValueError, match="no function 'moving_mean'"):
        ringspan.verify(model, plain_batch())

    # The probe still guards a declared class: this one is said to treat each token by itself.
    ringspan.register_family(Family(layers={mixer: Layer()}))
    outcome = ringspan.verify(model, plain_batch())
    assert outcome.exact and outcome.path == "general"
    assert not last_shard(model, shared_batch(GROUP)).shares_tokens


@pytest.mark.parametrize("check", [check_training, check_capabilities, check_a_wrong_declaration])
def test_a_separate_package(fresh_ranks, installed, check):
    fresh_ranks(1, check, installed)


def test_a_causal_model_that_cannot_generate_predicts_from_padding(monkeypatch):
    model, batch = tiny_model(attention="sdpa"), padded_batch([17, 5, 12], "left")
    monkeypatch.setattr(type(model), "can_generate", classmethod(lambda _: False))
    assert_exact(model, batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}, 2)


def check_a_refusal():
    ringspan.register_family(Family(model_types=["llama"], refusal="is only an example"))
    assert "llama is only an example" in ringspan.verify(tiny_model(), plain_batch()).refusal


def test_a_family_can_refuse_its_models(fresh_ranks):
    fresh_ranks(1, check_a_refusal)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Family(model_types="llama"), "takes a list"),
        (lambda: Family(classes=[nn.ReLU()]), "subclasses of torch.nn.Module"),
        (lambda: Family(layers={nn.ReLU: Layer}), "must be an instance"),
        (lambda: Layer(["prefixes"]), "shared prefixes"),
        (lambda: ringspan.register_family("llama"), "takes a ringspan.families.Family"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
