"""`ringspan.generate` on gloo ranks, with the weights spread in each way."""

import copy

import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan import UnsupportedError
from tests.model.test_generation_families import LATENT
from tests.model.test_hybrids import hybrid
from tests.parallel.test_parallelize import with_lora
from tests.support.generation import WITH_SCORES, assert_same_generation, prompts, repeated, seeded
from tests.support.models import assert_same, plain_batch, step, tiny_model

MODELS = {
    "window": lambda: tiny_model("gemma3_text", sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
    "llama": tiny_model,
    "lora": lambda: with_lora(tiny_model()),
    "latent": lambda: tiny_model("deepseek_v3", **LATENT),
    "hybrid": lambda: hybrid("qwen3_5_text"),
}


def assert_replica_generates(model, plain, replica, ranks_in_each):
    """Each replica has prompts of its own, and finishes at another time."""
    batch = repeated(prompts(14 + replica, 3, seed=replica), [0, 1, 0])
    arguments = {**batch, **WITH_SCORES, "do_sample": True, "max_new_tokens": 3 + 4 * replica}
    result, _ = seeded(dist.get_rank(), ringspan.generate, model, **arguments)
    first_rank = replica * ranks_in_each
    assert_same_generation(result, seeded(first_rank, plain.generate, **arguments, synced_gpus=False)[0])


def check_generation(kind, data_parallel, axes, options):
    plain, mesh = MODELS[kind](), ringspan.init_mesh(**axes)
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, data_parallel, **options)
    for _ in range(2):  # before any training step, and after one
        assert_replica_generates(model, plain, mesh.get_local_rank("dp"), mesh["cp"].size() * mesh["tp"].size())
        assert_same(step(model, plain_batch()), step(plain, plain_batch()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "kind", "data_parallel", "axes", "options"),
    [
        (4, "window", "fsdp", {"cp": 2}, {}),
        (4, "lora", "fsdp", {"cp": 2}, {}),
        (4, "hybrid", "fsdp", {"cp": 2}, {}),
        (4, "lora", "ddp", {"cp": 2}, {}),
        (4, "llama", "fsdp", {"cp": 4}, {"head_parallel": 2, "tile_tokens": 4, "tile_kv_heads": 1}),
        (4, "llama", "fsdp", {"cp": 2, "tp": 2}, {}),
        (4, "latent", "fsdp", {"cp": 2, "tp": 2}, {}),
    ],
)
def test_generation_between_training_steps(ranks, world, kind, data_parallel, axes, options):
    ranks(world, check_generation, kind, data_parallel, axes, options)


def check_one_replica_refuses():
    mesh = ringspan.init_mesh(cp=2)
    model, batch = ringspan.parallelize(tiny_model(), mesh), prompts(9, 4)
    pads_right = mesh.get_local_rank("dp") == 1
    wrong = {name: value.flip(1) for name, value in batch.items()} if pads_right else batch
    with pytest.raises(UnsupportedError, match="Pad on the left" if pads_right else "shares these weights"):
        ringspan.generate(model, **wrong, max_new_tokens=2)
    assert_replica_generates(model, tiny_model(), mesh.get_local_rank("dp"), 2)


@pytest.mark.slow
def test_replicas_that_share_weights_refuse_together(ranks):
    ranks(4, check_one_replica_refuses)


def check_pipeline():
    model = tiny_model()
    for each in ringspan.pipeline(model, ringspan.init_mesh(cp=2, pp=2)), model:
        with pytest.raises(UnsupportedError, match="pipeline"):
            ringspan.generate(each, **prompts(9))


@pytest.mark.slow
def test_a_pipeline_is_refused(ranks):
    ranks(4, check_pipeline)


def check_torch_ddp():
    plain, mesh = tiny_model(), ringspan.init_mesh(cp=2)
    model = torch.nn.parallel.DistributedDataParallel(ringspan.parallelize(copy.deepcopy(plain), mesh, None))
    for layer in model.module.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_replica_generates(model, plain, mesh.get_local_rank("dp"), 2)


@pytest.mark.slow
def test_a_wrapper_without_generate_around_compiled_layers(ranks):
    ranks(4, check_torch_ddp)
