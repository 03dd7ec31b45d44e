"""What people do around a parallelized model, in orders that sharding could silently break."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ringspan
from ringspan import UnsupportedError
from tests.support.models import assert_same, gradients, padded_batch, plain_batch, tiny_model, whole


def train_with_stray_forwards(model, grad_enabled):
    look = torch.set_grad_enabled(grad_enabled)(lambda: model(**plain_batch(seed=9)))
    look()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(2):
        model(**plain_batch(seed=seed)).loss.backward()
        look()
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(x) for name, x in model.state_dict().items()}


def check_stray_forwards(grad_enabled):
    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2))
    assert_same(*(train_with_stray_forwards(each, grad_enabled) for each in (model, tiny_model())))


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_a_forward_without_a_backward_changes_nothing(ranks, grad_enabled):
    ranks(2, check_stray_forwards, grad_enabled)


def check_wrong_orders():
    mesh, model = ringspan.init_mesh(cp=2), tiny_model()
    early = torch.optim.SGD(model.parameters())
    ringspan.parallelize(model, mesh)(**plain_batch()).loss.backward()
    with pytest.raises(UnsupportedError, match="Make it after `parallelize`"):
        early.step()
    with pytest.raises(UnsupportedError, match="Resize before"):
        model.resize_token_embeddings(100)
    with pytest.raises(UnsupportedError, match="Parallelize each"):
        ringspan.parallelize(nn.ModuleList([tiny_model(), tiny_model()]), mesh)
    with pytest.raises(TypeError, match=r"pipe\.step"):
        ringspan.pipeline(tiny_model(), mesh)(**plain_batch())

    model = tiny_model()
    early = torch.optim.SGD(model.parameters())
    ringspan.parallelize(model, mesh, "ddp")(**plain_batch()).loss.backward()
    early.step()  # DDP keeps the weights


def test_steps_in_the_wrong_order_are_refused(ranks):
    ranks(2, check_wrong_orders)


def check_input_gradient():
    def run(model):
        batch = padded_batch([7, 19], "right")
        embeddings = torch.randn(2, 19, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
        model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss.backward()
        return gradients(model) | {"input": embeddings.grad}

    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=dist.get_world_size()))
    assert_same(run(model), run(tiny_model()))


def test_every_rank_gets_the_whole_gradient_of_inputs_embeds(ranks):
    ranks(3, check_input_gradient)
