"""Tiles where weights are gathered or split, on ranks that hold unequal numbers of tiles."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ringspan
from ringspan.comm.transport import GroupTransport
from ringspan.options import Options
from ringspan_patches.attach import attach
from tests.model.test_head import HEADS
from tests.model.test_memory import LEAN, checkpointed
from tests.support.breadth import slow
from tests.support.models import assert_same, gradients, mean, plain_batch, step, tiny_model, whole

small_tiles = patch("ringspan.nn.loss.tile_size", lambda width: 3)


def uneven_batch(replica, turn=0):
    """Replicas differ in length, and all targets are on one rank of a ring of two."""
    batch = plain_batch(1, 20 + 16 * replica + 8 * turn, seed=replica)
    batch["labels"][:, : -(4 + 3 * replica + turn)] = -100
    return batch


def expected_step(plain, replicas, turn=0):
    return mean([step(plain, uneven_batch(replica, turn)) for replica in range(replicas)])


def assert_same_gradients(result, expected):
    assert_same(result | {"loss": expected["loss"]}, expected)


@small_tiles
def check_parallelize(data_parallel, tp):
    mesh, plain = ringspan.init_mesh(cp=2, tp=tp), tiny_model("qwen3", tie_word_embeddings=True)
    model = ringspan.parallelize(checkpointed(copy.deepcopy(plain)), mesh, data_parallel, **LEAN)
    for turn in range(2):
        result = step(model, uneven_batch(mesh.get_local_rank("dp"), turn))
        assert_same_gradients(result, expected_step(plain, mesh["dp"].size(), turn))


@pytest.mark.parametrize(("data_parallel", "tp"), [slow("ddp", 1), ("fsdp", 1), slow("fsdp", 2)])
def test_ddp_fsdp_and_tp(ranks, data_parallel, tp):
    ranks(4, check_parallelize, data_parallel, tp)


@small_tiles
def check_pipeline():
    plain, batch = tiny_model(), plain_batch(2, 30)
    model = checkpointed(copy.deepcopy(plain))
    loss = ringspan.pipeline(model, ringspan.init_mesh(cp=2, pp=2), microbatches=2, **LEAN).step(batch)
    result, expected = gradients(model) | {"loss": whole(loss).detach()}, step(plain, batch)
    assert_same(result, {name: expected[name] for name in result})
    return set(result)


def test_pipeline(ranks):
    assert set.union(*ranks(4, check_pipeline)) == {"loss", *dict(tiny_model().named_parameters())}


@small_tiles
def check_own_fsdp_units(names, evaluate_first):
    mesh, plain = ringspan.init_mesh(cp=2), tiny_model(tie_word_embeddings="model.embed_tokens" in names)
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, None, tile_tokens=3)
    fully_shard(model.model.layers[0].mlp.up_proj)
    fully_shard([model.get_submodule(name) for name in names], reshard_after_forward=len(names) == 1)
    fully_shard(model)
    if evaluate_first:
        with torch.no_grad():
            model(plain_batch()["input_ids"])
    for turn in range(2):
        assert_same(step(model, uneven_batch(0, turn)), expected_step(plain, 1, turn))


@pytest.mark.parametrize("evaluate_first", [slow(False), True])
@pytest.mark.parametrize(  # accelerate makes the last two units
    "names",
    [slow(["lm_head"]), ["model.norm", "lm_head"], slow(["model.norm", "model.embed_tokens", "lm_head"])],
    ids=str,
)
def test_a_head_that_fsdp_gathers_by_itself(ranks, names, evaluate_first):
    ranks(2, check_own_fsdp_units, names, evaluate_first)


@small_tiles
def check_zero(stage, head, reentrant):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    mesh = ringspan.init_mesh(cp=2)
    plain = HEADS[head]()
    model = checkpointed(copy.deepcopy(plain), reentrant)
    attach(model, GroupTransport(mesh.get_group("cp")), Options(**LEAN))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained.values(), 0), config=config)
    for turn in range(3):  # from the second step on, ZeRO-3 prefetches by the first one's trace
        engine.backward(engine(**uneven_batch(mesh.get_local_rank("dp"), turn)).loss)
        result = {name: deepspeed.utils.safe_get_full_grad(weight) for name, weight in trained.items()}
        assert_same_gradients(result, expected_step(plain, mesh["dp"].size(), turn))
        engine.step()


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize(
    ("stage", "head", "reentrant"),
    [(1, "tied", False), (2, "bias", True), (3, "tied", False), (3, "lora", True)],
)
def test_zero(fresh_ranks, world, stage, head, reentrant):
    fresh_ranks(world, check_zero, stage, head, reentrant)
