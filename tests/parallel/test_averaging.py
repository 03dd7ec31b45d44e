"""Loops and models for which DDP and FSDP alone would not average every gradient."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ringspan
from ringspan import UnsupportedError
from tests.support.models import assert_same, gradients, plain_batch, step, tiny_model


def pair(plain, data_parallel, **sizes):
    return plain, ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(**sizes or {"cp": 2}), data_parallel)


def two_forwards_then_two_backwards(model):
    for loss in [model(**plain_batch(seed=seed)).loss for seed in range(2)]:
        loss.backward()


def two_forwards_and_one_backward(model):
    (model(**plain_batch()).loss * model(**plain_batch(seed=1)).loss).backward()


def a_forward_that_is_dropped(model):
    kept, _ = [model(**plain_batch(seed=seed)).loss for seed in range(2)]
    kept.backward()


def an_evaluation_before_the_backward(model):
    loss = model(**plain_batch()).loss
    with torch.no_grad():
        model(**plain_batch(seed=1))
    loss.backward()


def a_loss_without_the_head(model):
    model(plain_batch()["input_ids"], output_hidden_states=True).hidden_states[1].square().mean().backward()


LOOPS = [
    two_forwards_then_two_backwards,
    two_forwards_and_one_backward,
    a_forward_that_is_dropped,
    an_evaluation_before_the_backward,
    a_loss_without_the_head,
]


def check_loop(loop, data_parallel):
    plain, model = pair(tiny_model(), data_parallel)
    for _ in range(2):
        for each in plain, model:
            each.zero_grad()
            loop(each)
        assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("loop", LOOPS)
def test_loops(ranks, loop, data_parallel):
    ranks(2, check_loop, loop, data_parallel)


def check_unused_weight(data_parallel):
    plain = tiny_model()
    plain.spare, plain.model.layers[0].spare = nn.Linear(4, 4), nn.Linear(4, 4)
    plain, model = pair(plain, data_parallel)
    for seed in range(2):
        assert_same(step(model, plain_batch(seed=seed)), step(plain, plain_batch(seed=seed)))


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_weight_that_is_never_used_gets_no_gradient(ranks, data_parallel):
    ranks(2, check_unused_weight, data_parallel)


@ringspan.declare
class ListOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        choice, result = (x[..., 0] > 0).long(), torch.zeros_like(x)
        self.chosen = choice.unique().tolist()
        for number in self.chosen:
            result[choice == number] = self.experts[number](x[choice == number])
        return result


def check_skipped_expert(data_parallel):
    """Token 3 goes to the first expert, and token 4 to the second. Only rank 0 holds the row's start."""
    plain = tiny_model()
    plain.model.layers[0].mlp = ListOfExperts()
    plain.model.embed_tokens.weight.data[3:5, 0] = torch.tensor([-30.0, 30.0])
    plain.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    ids = torch.tensor([[4] * 2 + [3] * 22])
    batch = plain_batch(1, 24) | {"input_ids": ids}
    plain, model = pair(plain, data_parallel)
    for _ in range(2):
        result, expected = step(model, batch), step(plain, batch)
        assert_same(result, expected)
    return model.model.layers[0].mlp.chosen


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_an_expert_that_one_rank_skips(ranks, data_parallel):
    assert ranks(2, check_skipped_expert, data_parallel) == [[0, 1], [0]]


def check_copies():
    plain, model = pair(tiny_model(), "ddp")
    batch = plain_batch()
    step(model, batch)
    twin, average = copy.deepcopy(model), AveragedModel(model)
    expected = step(plain, batch)
    average.update_parameters(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same(step(twin, batch), expected)
    with torch.no_grad():
        assert_same({"loss": average(**batch).loss}, {"loss": expected["loss"]})
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_same(step(model, batch), step(plain, batch))
    with pytest.raises(UnsupportedError, match=r"Call model\.save_pretrained"):
        torch.save(model, io.BytesIO())


def test_copies_work_and_pickling_says_what_to_call(ranks):
    ranks(2, check_copies)


def check_bad_label():
    (plain, model), batch = pair(tiny_model(), "ddp"), plain_batch()
    with pytest.raises(ValueError, match=r"97.*vocabulary"):
        ringspan.token_logprobs(model, **batch | {"labels": batch["labels"].index_fill(1, torch.tensor(3), 97)})
    assert_same(step(model, batch), step(plain, batch))


def test_a_bad_label_for_token_logprobs_stops_every_rank(ranks):
    ranks(2, check_bad_label)


def world_timeout():
    return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout


def check_timeout(data_parallel):
    before = world_timeout()
    mesh = ringspan.init_mesh(cp=2)
    step(ringspan.parallelize(tiny_model(), mesh, data_parallel, timeout=77), plain_batch())
    assert world_timeout() == before


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_the_users_own_group_keeps_its_timeout(ranks, data_parallel):
    ranks(2, check_timeout, data_parallel)


def check_tensor_parallel():
    plain, model = pair(tiny_model("qwen3"), "fsdp", tp=2)
    assert_same(step(model.eval().train(), plain_batch()), step(plain, plain_batch()))


def test_tp_still_sums_the_gradients_of_head_norms_after_an_evaluation(ranks):
    ranks(2, check_tensor_parallel)


def check_gradients_that_bypass_the_weights():
    plain, model = pair(tiny_model(), "ddp")
    for each in plain, model:
        halved = {name: weight / 2 for name, weight in each.named_parameters()}
        torch.func.functional_call(each, halved, kwargs=plain_batch()).loss.backward()
    assert_same(gradients(model), gradients(plain))


def test_gradients_that_bypass_the_weights(ranks):
    ranks(2, check_gradients_that_bypass_the_weights)
