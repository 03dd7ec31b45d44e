"""Parts of a model, called by hand under FSDP and DDP."""

import copy
import io
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, linear
from torch.optim.optimizer import _foreach_supported_types
from torch.utils.checkpoint import checkpoint
from transformers import BatchEncoding

import ringspan
from tests.parallel.training import with_lora
from tests.support.breadth import cases
from tests.support.models import assert_same, gradients, plain_batch, tiny_model, whole


def decoder(model):
    return model.get_decoder()


def next_token_loss(logits, ids):
    return cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def own_head(model, ids):
    return decoder(model)(ids).last_hidden_state.sin().mean()


def trunk_then_head(model, ids):
    return next_token_loss(model.lm_head(decoder(model)(ids).last_hidden_state), ids)


def edited_in_place(model, ids):
    return decoder(model)(ids).last_hidden_state.mul_(2).sin().mean()


def checkpointed_head(model, ids):
    chunks = decoder(model)(ids).last_hidden_state.chunk(2, 1)
    return sum(checkpoint(lambda x: model.lm_head(x).sin().mean(), x, use_reentrant=False) for x in chunks)


def embeddings_first(model, ids):
    return model(inputs_embeds=model.get_input_embeddings()(ids) * 1.5, labels=ids).loss


def embeddings_last(model, ids):
    return model(ids, labels=ids).loss + model.get_input_embeddings()(ids).sin().mean()


def embeddings_alone(model, ids):
    return model.get_input_embeddings()(ids).sin().mean()


def early_exit(model, ids):
    outputs = model(ids, labels=ids, output_hidden_states=True)
    return outputs.loss + next_token_loss(model.lm_head(decoder(model).norm(outputs.hidden_states[1])), ids)


def logit_lens(model, ids):
    outputs = model(ids, labels=ids, output_hidden_states=True)
    with torch.no_grad():
        scale = model.lm_head(outputs.hidden_states[1]).std()
    return outputs.loss * scale


def gathered_weight(model, ids):
    return next_token_loss(linear(decoder(model)(ids).last_hidden_state, whole(model.lm_head.weight)), ids)


def weight_as_head(model, ids):
    return next_token_loss(decoder(model)(ids).last_hidden_state @ model.lm_head.weight.T, ids)


def detached_weight(model, ids):
    hidden = decoder(model)(ids).last_hidden_state
    with torch.no_grad():
        scale = (hidden @ model.lm_head.weight.t()).std()
    return scale * next_token_loss(linear(hidden, model.lm_head.weight.detach() + model.lm_head.weight.data), ids)


def penalties(model, ids):
    loss = model(ids, labels=ids).loss * (1 + model.lm_head.weight.mean())
    loss += sum(weight.square().sum() for weight in model.parameters()) / 100
    return loss + (model.lm_head.weight.T @ model.lm_head.weight).sin().mean()


def memory_tokens(model, ids):
    table = model.get_input_embeddings().weight
    first = model(inputs_embeds=table[None, :13].expand(3, -1, -1), labels=ids).loss
    embeds = torch.cat([table[:4].expand(3, -1, -1), table[ids[:, 4:]]], 1)
    return first + model(inputs_embeds=embeds, labels=ids).loss


LOSSES = [
    *(embeddings_alone, own_head, trunk_then_head, edited_in_place, checkpointed_head),
    *(embeddings_first, embeddings_last, early_exit, logit_lens, gathered_weight),
    *(weight_as_head, detached_weight, penalties, memory_tokens),
]


def assert_equal_with_parts(plain, model, cp, losses=LOSSES):
    """Each replica has its own batch. The weights change between the calls, so a stale gathered copy would show."""
    batches = [plain_batch(3, 13, seed)["input_ids"] for seed in range(dist.get_world_size() // cp)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (plain, model)]
    for loss_of in losses:
        expected, loss = [loss_of(plain, ids) for ids in batches], loss_of(model, batches[dist.get_rank() // cp])
        (sum(expected) / len(expected)).backward()
        loss.backward()
        try:
            assert_same({"loss": loss} | gradients(model), {"loss": expected[dist.get_rank() // cp]} | gradients(plain))
        except AssertionError as error:
            raise AssertionError(loss_of) from error
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check_parts(data_parallel, way):
    plain = tiny_model(tie_word_embeddings=way == "tied")
    plain = with_lora(plain) if way == "lora" else plain
    settings = {"outputs": "sharded"} if way == "sharded" else {"replicas": 2} if way == "hsdp" else {}
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), data_parallel, **settings)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    assert_equal_with_parts(plain, model, 2, LOSSES[way == "lora" :])


@pytest.mark.parametrize(
    ("data_parallel", "way"),
    cases(["fsdp", "ddp"], ["untied", "tied", "lora", "sharded", "checkpointed"], quick=[("fsdp", "tied")]),
)
def test_parts_give_one_process_s_gradients(ranks, data_parallel, way):
    ranks(2, check_parts, data_parallel, way)


@pytest.mark.slow
@pytest.mark.parametrize(("data_parallel", "way"), [("ddp", "untied"), ("fsdp", "untied"), ("fsdp", "hsdp")])
def test_parts_on_two_replicas(ranks, data_parallel, way):
    ranks(4, check_parts, data_parallel, way)


def check_weights_stay_torch_s():
    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2))
    weight = model.lm_head.weight
    assert type(weight) in _foreach_supported_types
    assert type(torch.zeros_like(weight)) is DTensor and isinstance(weight.clone(), DTensor)
    if dist.get_rank() == 0:  # none of these is a collective
        assert torch.ones(3, dtype=torch.half).to(weight).dtype == weight.dtype
        assert "Shard" in repr(weight)
        torch.save(model.state_dict(), file := io.BytesIO())
        assert b"ringspan" not in file.getvalue()
    with torch.no_grad(), pytest.raises(RuntimeError, match="mixed"):  # and not an edit of a gathered copy
        weight.copy_(torch.zeros(weight.shape))


def test_a_weight_that_meets_no_plain_tensor_stays_sharded(ranks):
    ranks(2, check_weights_stay_torch_s)


def loss_on_a_captured_tensor(name, model, ids):
    """The model's outputs, which tell FSDP and DDP of a backward, have no part in it."""
    captured = []
    with model.get_submodule(name).register_forward_hook(lambda _, args, x: captured.append(x)):
        model(ids)
    return captured[0].sin().mean()


def check_captured_tensors(data_parallel, name):
    plain = tiny_model()
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), data_parallel)
    assert_equal_with_parts(plain, model, 2, [partial(loss_on_a_captured_tensor, name)] * 2 + [early_exit])


CAPTURED = ["model.layers.0", "model.layers.1.mlp.up_proj", "model.norm", "model.embed_tokens"]


@pytest.mark.parametrize(
    ("data_parallel", "name"), cases(["ddp", "fsdp"], CAPTURED, quick=[("ddp", CAPTURED[0]), ("fsdp", CAPTURED[1])])
)
def test_a_loss_on_a_captured_tensor_alone(ranks, data_parallel, name):
    ranks(2, check_captured_tensors, data_parallel, name)


class Scorer(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.model, self.score, self.container = tiny_model().model, nn.Linear(32, 1), container

    def forward(self, ids):
        scores = self.score(self.model(ids).last_hidden_state[:, -1])
        return BatchEncoding({"scores": scores}) if self.container == "mapping" else SimpleNamespace(scores=scores)


def check_containers():
    for container in "mapping", "object":
        plain = Scorer(container)
        model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
        assert_equal_with_parts(plain, model, 2, [lambda model, ids: model(ids).scores.sin().sum()] * 2)


def test_outputs_in_a_container_that_fsdp_does_not_open(ranks):
    ranks(2, check_containers)
