"""Latent attention with sharded weights. One replica sends latents, and the other's documents need not travel."""

import copy
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from peft import LoraConfig, get_peft_model

import ringspan
from ringspan_patches.model.on_ring import ring_of
from tests.integrations.common import zero_config
from tests.support.breadth import cases, slow
from tests.support.latent import latent_model
from tests.support.models import assert_same, gradients, mean, packed_batch, plain_batch, shards_of, step

BATCHES = plain_batch(1, 61), packed_batch([8] * 8)


def check_gradients(folder, backend, targets):
    warnings.filterwarnings("error", "The ring sends full")
    plain = latent_model()
    if targets:
        plain = get_peft_model(plain, LoraConfig(r=4, target_modules=[targets], init_lora_weights=False))
    model = copy.deepcopy(plain)
    batches = BATCHES[: 1 if backend == "tp" else 2]
    if backend == "zero3":
        ringspan.enable()
        config = zero_config(3, 2, train_batch_size=2)
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
    else:
        engine = ringspan.parallelize(model, ringspan.init_mesh(cp=2, tp=2 if backend == "tp" else 1))
    shards = shards_of(next(filter(ring_of, model.modules())))

    replica = dist.get_rank() // 2 % len(batches)
    loss = engine(**batches[replica]).loss
    if backend == "zero3":
        engine.backward(loss)
        result = {name: safe_get_full_grad(x) for name, x in model.named_parameters() if x.requires_grad}
    else:
        loss.backward()
        result = gradients(model)
    expected = mean([step(plain, batch) for batch in batches])
    assert_same(result, {name: x for name, x in expected.items() if name != "loss"})
    assert [shard.sends_latents for shard in shards] == [replica == 0]


@pytest.mark.parametrize(
    ("backend", "targets"),
    [*cases(["fsdp", "zero3"], [None, "kv_b_proj", "q_a_proj"], quick=[]), slow("tp", None)],
)
def test_the_expansions_gradient(job, backend, targets):
    job(4, check_gradients, backend, targets)
