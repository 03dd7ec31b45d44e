"""Parts of a model and gradient hooks, where accelerate or DeepSpeed has spread the weights."""

import copy

import deepspeed
import pytest
import torch

import ringspan
from tests.integrations.common import weights, zero_config
from tests.integrations.test_accelerate import make_accelerator
from tests.parallel.test_gradient_hooks import BATCH, clamp_gradients
from tests.parallel.test_parts import LOSSES, Scorer, assert_equal_with_parts, gathered_weight
from tests.parallel.training import with_lora
from tests.support.breadth import cases
from tests.support.models import assert_same, tiny_model


def check_parts(folder, backend, way):
    accelerator, losses = make_accelerator(backend, 2), LOSSES[way == "lora" :]
    plain = tiny_model(tie_word_embeddings=way == "tied")
    if way == "lora":
        plain = with_lora(plain)
    if way == "container":
        plain, losses = Scorer("mapping"), [lambda model, ids: model(ids).scores.sin().sum()] * 2
        plain._no_split_modules = ["LlamaDecoderLayer"]
    model = copy.deepcopy(plain)
    if way == "hooked":  # without a gathered weight, for which FSDP's hooks are refused
        clamp_gradients(plain), clamp_gradients(model)
        losses = losses[: losses.index(gathered_weight)]
    accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert_equal_with_parts(plain, model, 2, losses)


@pytest.mark.parametrize(
    ("backend", "way"),
    [
        *cases(["fsdp"], ["untied", "tied", "lora", "container", "hooked"], quick=[]),
        *cases(["ddp"], ["tied"], quick=[]),
    ],
)
def test_parts_under_accelerate(job, backend, way):
    job(2, check_parts, backend, way)


def check_zero(folder, stage):
    ringspan.enable()
    plain = tiny_model()
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (plain, model)]
    config = zero_config(stage, 2, train_micro_batch_size_per_gpu=3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizers[1], config=config)
    if stage < 3:
        asked = [torch.autograd.grad(each(**BATCH).loss, list(each.parameters())) for each in (model, plain)]
        assert_same(*(dict(enumerate(grads)) for grads in asked))
    clamp_gradients(plain), clamp_gradients(model)
    outputs = [each(BATCH["input_ids"], output_hidden_states=True) for each in (engine, plain)]
    for hidden in (*outputs[0].hidden_states, *outputs[1].hidden_states):
        hidden.retain_grad()
    engine.backward(outputs[0].logits.sin().mean())
    engine.step()
    outputs[1].logits.sin().mean().backward()
    optimizers[0].step()
    assert_same(*({i: hidden.grad for i, hidden in enumerate(each.hidden_states)} for each in outputs))
    assert_same(weights(model), weights(plain))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_hooks_and_autograd_grad_under_zero(job, stage):
    job(2, check_zero, stage)
