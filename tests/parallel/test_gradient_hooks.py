"""Hooks, `retain_grad()` and `torch.autograd.grad` give one process's values or raise, and so does a step."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan import UnsupportedError
from tests.parallel.test_averaging import ListOfExperts, pair
from tests.support.breadth import cases
from tests.support.models import assert_same, gradients, padded_batch, plain_batch, step, tiny_model

BATCH = plain_batch(3, 13)


def clamp_gradients(model):
    return [weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)) for weight in model.parameters()]


def check_weight_hooks(data_parallel, **options):
    plain, mesh = tiny_model(tie_word_embeddings=True), ringspan.init_mesh(cp=2)
    model = copy.deepcopy(plain)
    handles = clamp_gradients(plain) + clamp_gradients(model)
    ringspan.parallelize(model, mesh, data_parallel, **options)
    for _ in "registered before parallelize", "and after":
        assert_same(step(model, BATCH), step(plain, BATCH))
        for handle in handles:
            handle.remove()
        assert_same(step(model, BATCH), step(plain, BATCH))
        handles = clamp_gradients(plain) + clamp_gradients(model)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_hook_on_a_weight_gets_its_full_gradient(ranks, data_parallel):
    ranks(2, check_weight_hooks, data_parallel, tile_tokens=4)


def check_hooks_on_one_rank(data_parallel):
    (plain, model), seen = pair(tiny_model(), data_parallel), []
    weight = model.model.layers[0].mlp.up_proj.weight
    if dist.get_rank() == 0:
        weight.register_hook(seen.append)
    assert_same(step(model, BATCH), step(plain, BATCH))
    if dist.get_rank() == 0:
        assert_same(dict(enumerate(seen)), {0: plain.model.layers[0].mlp.up_proj.weight.grad})
        weight.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match="only some ranks"):
        step(model, BATCH)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_hook_on_one_rank_may_only_read(ranks, data_parallel):
    ranks(2, check_hooks_on_one_rank, data_parallel)


def check_autograd_grad(data_parallel):
    plain, model = pair(tiny_model(), data_parallel)
    results = [torch.autograd.grad(each(**BATCH).loss, list(each.parameters())) for each in (model, plain)]
    assert_same(*(dict(enumerate(result)) for result in results))
    assert not gradients(model)
    results = []
    for each in model, plain:  # as in first-order meta-learning
        halved = {name: weight / 2 for name, weight in each.named_parameters() if "layers" in name}
        loss = torch.func.functional_call(each, halved, kwargs=BATCH).loss
        results.append(dict(enumerate(torch.autograd.grad(loss, list(halved.values())))))
    assert_same(*results)


@pytest.mark.parametrize("data_parallel", ["ddp", None])
def test_autograd_grad_of_weights(ranks, data_parallel):
    ranks(2, check_autograd_grad, data_parallel)


def check_refusals():
    _, model = pair(tiny_model(), "ddp")
    loss = model(**BATCH).loss
    model.lm_head.weight.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match="Register it before the forward"):
        loss.backward()

    _, model = pair(tiny_model(), "fsdp")
    penalty = model.lm_head.weight.full_tensor().square().sum()
    for ask in partial(torch.autograd.grad, allow_unused=True), torch.autograd.backward:
        with pytest.raises(UnsupportedError, match="cannot reach a weight that FSDP2 has sharded"):
            ask(model(**BATCH).loss, inputs=[model.lm_head.weight])
    model.lm_head.weight.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match="used outside its module"):
        (model(**BATCH).loss + penalty).backward()

    with_experts = tiny_model()
    with_experts.model.layers[0].mlp = ListOfExperts()
    for model, message in (
        (pair(with_experts, "ddp")[1], "may skip"),
        (pair(tiny_model(), "fsdp", tp=2)[1], "tensor or"),
    ):
        clamp_gradients(model)
        with pytest.raises(UnsupportedError, match=message):
            model(**BATCH)


def test_what_cannot_get_the_full_gradient_is_refused(ranks):
    ranks(2, check_refusals)


def gradients_of_hidden_states(model, batch):
    def forward():
        outputs = model(**batch, output_hidden_states=True)
        return outputs.hidden_states, outputs.loss + outputs.hidden_states[1][:, :5].sin().mean()

    hidden, loss = forward()
    results = {f"asked {i}": grad for i, grad in enumerate(torch.autograd.grad(loss, hidden))}
    model.zero_grad()
    hidden, loss = forward()
    hidden[1].register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    hidden[0].register_hook(torch.neg).remove()
    for each in hidden:
        each.retain_grad()
    loss.backward()
    results |= {f"retained {i}": each.grad for i, each in enumerate(hidden)}
    return results | gradients(model)


def check_hidden_states(data_parallel, way):
    plain, options = tiny_model(), {"outputs": "sharded" if "sharded" in way else "whole"}
    if "general" in way:
        plain.model.layers[0].register_forward_hook(lambda _, args, x: x * 2)
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), data_parallel, **options)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    batch = padded_batch([13, 7, 9], "right") if way == "padded" else BATCH
    assert_same(gradients_of_hidden_states(model, batch), gradients_of_hidden_states(plain, batch))
    if way == "plain":
        torch.save(hidden := model(**BATCH, output_hidden_states=True).hidden_states[1], file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue())).equal(hidden)
        assert type(hidden + 1) is torch.Tensor


WAYS = ["plain", "padded", "checkpointed", "sharded", "general", "general and sharded"]


@pytest.mark.parametrize(
    ("data_parallel", "way"),
    cases(["fsdp", "ddp"], WAYS, quick=[("fsdp", "plain"), ("ddp", "sharded"), ("ddp", "general")]),
)
def test_gradients_of_hidden_states(ranks, data_parallel, way):
    ranks(2, check_hidden_states, data_parallel, way)


def check_router_logits():
    def gradient(model):
        outputs = model(**BATCH, output_router_logits=True)
        return outputs.router_logits[0], dict(enumerate(torch.autograd.grad(outputs.loss, outputs.router_logits)))

    (_, expected), (logits, result) = map(gradient, pair(tiny_model("mixtral", num_local_experts=4), "ddp"))
    assert_same(result, expected)
    with pytest.raises(UnsupportedError, match="from a forward hook"):
        logits.retain_grad()


def test_gradients_of_router_logits(ranks):
    ranks(2, check_router_logits)


def check_steps_without_averaging():
    _, model = pair(tiny_model(), "ddp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.no_sync():
        model(**BATCH).loss.backward()
    with pytest.raises(UnsupportedError, match="have not been averaged"):
        optimizer.step()
    with pytest.raises(UnsupportedError, match="have not been averaged"):
        optimizer.step(lambda: None)
    optimizer.step(closure=lambda: model(**BATCH).loss.backward())
    model(**BATCH).loss.backward()
    optimizer.step()
    model.lm_head.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(UnsupportedError, match="have not been averaged"):
        model(**BATCH).loss.backward()

    _, model = pair(tiny_model(), "fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.set_requires_gradient_sync(False)
    model(**BATCH).loss.backward()
    with pytest.raises(UnsupportedError, match="FSDP has not averaged"):
        optimizer.step()
    model.set_requires_gradient_sync(True)
    model(**BATCH).loss.backward()
    optimizer.step()
    model.unshard()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(**BATCH).loss.backward()
    with pytest.raises(UnsupportedError, match="gathered copies"):
        optimizer.step()


def test_a_step_with_gradients_that_missed_the_averaging_is_stopped(ranks):
    ranks(2, check_steps_without_averaging)
