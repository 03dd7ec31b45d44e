"""Vision-language models."""

import copy

import pytest
import torch
from transformers import AutoConfig

import ringspan
from ringspan_patches.verify.batches import make_batches
from ringspan_patches.verify.models import build_model
from tests.support.breadth import cases, slow
from tests.support.models import assert_exact, assert_same, mean, step


def vision_model(kind):
    model = build_model(AutoConfig.for_model(kind), None).train()
    return model, make_batches(model, 40)


@pytest.mark.parametrize(
    ("cp", "kind"),
    cases(
        [2, 3],
        ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava"],
        quick=[(3, "qwen2_vl"), (2, "qwen3_vl"), (2, "gemma3"), (3, "llava")],
    ),
)
def test_an_image_across_a_chunk_edge(kind, cp):
    model, batches = vision_model(kind)
    is_image = batches["image"]["input_ids"][0] == model.config.image_token_id
    layout = ringspan.Layout.zigzag([len(is_image)], cp)
    assert sum(is_image[layout.indices(rank)].any() for rank in range(cp)) > 1
    assert_exact(model, batches["image"], cp)
    assert any("vis" in name and weight.grad is not None for name, weight in model.named_parameters())


def check_text_only_replica(kind, data_parallel):
    mesh, (plain, batches) = ringspan.init_mesh(cp=2), vision_model(kind)
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, data_parallel)
    with_image, text_only = step(plain, batches["image"]), step(plain, batches["plain"])
    expected = mean([with_image, {name: torch.zeros_like(x) for name, x in with_image.items()} | text_only])
    replica = mesh.get_local_rank("dp")
    for turn in replica, 1 - replica:
        result = step(model, batches[("image", "plain")[turn]])
        assert_same(result, expected | {"loss": (with_image, text_only)[turn]["loss"]})


@pytest.mark.parametrize(
    ("kind", "data_parallel"), [slow("qwen3_vl", "fsdp"), slow("llava", "fsdp"), ("qwen2_vl", "ddp")]
)
def test_a_replica_without_an_image(ranks, kind, data_parallel):
    ranks(4, check_text_only_replica, kind, data_parallel)
