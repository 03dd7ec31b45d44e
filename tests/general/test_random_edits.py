"""Random edits at random places of a model, against one process."""

import random

import pytest
import torch
from torch.nn import functional as F

from tests.general.edits import Around
from tests.general.test_edits import BATCHES
from tests.support.breadth import slow
from tests.support.models import assert_exact, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")


def written(x, place):
    x = x.clone()
    x[:, place] = 2 * x[:, place - 1]
    return x


# Each takes [rows, length, features] and a small number.
CHANGES = [
    lambda x, n: written(x, n),
    lambda x, n: written(x, -n),
    lambda x, n: torch.cat([x[:, n:], x[:, :n]], 1),
    lambda x, n: x + x[:, ::n].mean(1, keepdim=True),
    lambda x, n: x + x[:, -n, None],
    lambda x, n: x + x.roll(n, 1) / 2,
    lambda x, n: x + F.pad(x, (0, 0, n, -n)) / 2,
    lambda x, n: x.flip(1),
    lambda x, n: x.cumsum(1) / x.shape[1],
    lambda x, n: x - x.amax(1, keepdim=True) / n,
    lambda x, n: x / (x.std() + 1),
    lambda x, n: x * x.softmax(1) * x.shape[1] / 2,
    lambda x, n: x + x.mean(0),
    lambda x, n: x * torch.linspace(0.5, 1.5, x.shape[1])[:, None],
    lambda x, n: x * (0.5 + torch.rand(len(x), 1, 1)),
    lambda x, n: x + torch.randn(x.shape[1:]) / 4,
    lambda x, n: x * (x.norm(dim=-1, keepdim=True) > x.norm(dim=-1).median() * 1.01),
    lambda x, n: x.flatten(0, 1).tanh().view_as(x),
]
PLACES = [
    *("embed_tokens", "norm", "layers.{}", "layers.{}.input_layernorm", "layers.{}.mlp", "layers.{}.mlp.act_fn"),
    *(
        "layers.{}.mlp.up_proj",
        "layers.{}.self_attn.q_proj",
        "layers.{}.self_attn.v_proj",
        "layers.{}.self_attn.o_proj",
    ),
]


def insert_an_edit(decoder, rng):
    name, change, n = rng.choice(PLACES).format(rng.randrange(2)), rng.choice(CHANGES), rng.randint(1, 4)
    try:
        module = decoder.get_submodule(name)
    except AttributeError:  # an earlier edit has wrapped its parent
        return
    way = "hook" if name == "embed_tokens" else rng.choice(["hook", "pre-hook", "wrapper"])
    if way == "hook":
        module.register_forward_hook(lambda _, __, x: change(x, n))
    elif way == "pre-hook":
        module.register_forward_pre_hook(lambda _, args: (change(args[0], n), *args[1:]))
    else:
        decoder.set_submodule(name, Around(module, lambda _, x: change(x, n)))


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 200))])
def test_random_edits(seed):
    rng = random.Random(seed)
    model, batch = tiny_model(attention=rng.choice(["sdpa", "sdpa", "eager"])).double(), rng.choice(list(BATCHES))
    if batch == "left":  # where the kernels differ, padding gets SDPA's values
        model.set_attn_implementation("sdpa")
    for _ in range(rng.randint(1, 4)):
        insert_an_edit(model.model, rng)
    if rng.random() < 0.3:
        model.gradient_checkpointing_enable({"use_reentrant": rng.random() < 0.5})

    def loss(model):
        torch.manual_seed(seed)
        return model(**BATCHES[batch]()).loss

    assert_exact(model, loss, cp=rng.randint(2, 4))
