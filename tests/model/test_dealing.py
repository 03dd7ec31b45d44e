"""Encoders that are dealt over a ring, against the untouched model."""

import inspect
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves_with_path

import ringspan
from benchmarks.encoders import encoders
from ringspan_patches.verify.compare import NoFloat32, to_float64
from tests.support.breadth import cases, slow
from tests.support.media import Sizes, media_batch, media_model
from tests.support.models import assert_same, mean, on_ring, step

pytestmark = pytest.mark.filterwarnings("error:.*every rank runs the encoders")

IMAGES = {"images": [1, 3, 2, 1, 2]}
BOTH = IMAGES | {"videos": [4, 4]}
FAMILIES = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], BOTH),
    **dict.fromkeys(["gemma3", "llava", "pixtral", "llava_next", "mistral3", "internvl"], IMAGES),
    **dict.fromkeys(["llava_next_video", "llava_onevision", "video_llava"], BOTH),
    "gemma4": BOTH | {"clips": [20, 9, 14, 20]},
}
WHOLE_IN_OLD_VERSIONS = {"gemma4": "videos", "llava_onevision": "videos", "video_llava": "images"}
ILL_CONDITIONED = "gemma3n", "gemma4", "qwen3_5", "qwen3_5_moe"  # in fp32, one process alone is off by 1e-4


def encoder_outputs(outputs):
    """Every tensor that a model returns from its encoders, by its place."""
    returned = {name: x for name, x in outputs.items() if name.startswith(("image", "video", "audio"))}
    return {keystr(path): x for path, x in tree_leaves_with_path(returned) if x is not None}


def assert_exact(model, batch, cp):
    """The loss, every gradient, and the encoders' own outputs on every rank."""
    if in_float64 := model.config.model_type in ILL_CONDITIONED:
        to_float64(model)
        batch = {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}

    def play(model):
        seen = {}

        def forward(model):
            outputs = model(**batch)
            seen.update(encoder_outputs(outputs))
            return outputs.loss

        with NoFloat32() if in_float64 else nullcontext():
            return step(model, forward), seen

    results, (expected, expected_outputs) = on_ring(model, cp, play), play(model)
    assert_same(mean([result for result, _ in results]), expected)
    for _, outputs in results:
        assert {name: (x.shape, x.dtype) for name, x in outputs.items()} == {
            name: (x.shape, x.dtype) for name, x in expected_outputs.items()
        }
        for name, x in expected_outputs.items():
            assert (outputs[name].float() - x.float()).norm() <= 1e-5 * x.float().norm(), name


@pytest.mark.parametrize(("kind", "rows"), cases(FAMILIES, [1, 2], quick=[("qwen3_vl", 2), ("llava_onevision", 1)]))
def test_a_family_with_all_its_media(kind, rows):
    model, media = media_model(kind), dict(FAMILIES[kind])
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        media.pop(WHOLE_IN_OLD_VERSIONS.get(kind), None)
    assert_exact(model, media_batch(model, **media, rows=rows), 3)


@pytest.mark.parametrize("kind", ["llava", slow("qwen3_vl"), slow("mistral3"), slow("llava_next")])
def test_fewer_images_than_ranks(kind):
    model = media_model(kind)
    assert_exact(model, media_batch(model, images=[2]), 3)


@pytest.mark.slow
def test_onevision_crops_only_an_image_that_is_alone_in_its_sample():
    model, counts = media_model("llava_onevision"), torch.tensor([5, 1, 2])
    assert_exact(model, media_batch(model, images=[1, 2, 1, 2, 1, 2, 1, 2], batch_num_images=counts), 3)


@pytest.mark.slow
def test_crops_that_come_as_one_stack():
    model = media_model("llava_next")
    batch = media_batch(model, **IMAGES)
    assert_exact(model, batch | {"pixel_values": batch["pixel_values"].flatten(0, 1)}, 2)


@pytest.mark.slow
def test_gemma_3n_with_sound():
    model = media_model("gemma3n")
    batch = media_batch(model, clips=[40, 17, 64])
    batch["input_ids"][0, [3, 5]] = torch.tensor([112, 123])  # from the projectors' own tables
    assert_exact(model, batch, 2)


def sizes_of(model, batch):
    with torch.no_grad():
        model(**batch)  # the probe
    with Sizes(model) as sizes:
        model(**batch).loss.backward()
    return sizes


@pytest.mark.parametrize(
    ("kind", "media"),
    [
        ("qwen3_vl", {"videos": [13]}),
        slow("qwen2_5_vl", {"images": [3] * 4 + [1] * 13}),
        slow("llava_onevision", {"videos": [19]}),
        slow("gemma3", {"images": [1] * 13}),
    ],
)
def test_a_rank_encodes_its_share_and_holds_its_own_tokens(kind, media):
    model, cp = media_model(kind), 4
    batch = media_batch(model, **media)
    ranks = on_ring(model, cp, lambda model: sizes_of(model, batch), outputs="sharded")
    plain, tokens = sizes_of(model, batch), batch["input_ids"].numel()
    assert sum(rank.pixels for rank in ranks) == plain.pixels
    assert max(rank.pixels for rank in ranks) <= 1.3 / cp * plain.pixels
    assert sum(rank.embedded for rank in ranks) == tokens
    whole = {tokens, int((batch["labels"] == -100).sum())}  # all embeddings, and all features
    assert whole <= plain.vectors
    assert not any(whole & rank.vectors for rank in ranks)


def test_a_rank_without_a_token():
    ids = torch.tensor([[5, 6]])
    assert_exact(media_model("llava"), {"input_ids": ids, "labels": ids}, 3)


def test_the_pixels_own_gradient():
    def play(model):
        pixels = batch["pixel_values"].clone().requires_grad_()
        model(**batch | {"pixel_values": pixels}).loss.backward()
        return {"pixels": pixels.grad}

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    for result in on_ring(model, 2, play):
        assert_same(result, play(model))


@pytest.mark.parametrize("kind", ["llava", slow("qwen3_vl"), slow("gemma4")])
def test_too_few_placeholders_are_the_models_own_error_on_every_rank(kind):
    def message(model):
        with pytest.raises(ValueError, match="do not match") as error:
            model(**batch)
        assert not {"language_model", "get_image_features"} & vars(model.model).keys()
        return str(error.value).rpartition(": ")[0]  # in place of the features, LLaVA counts their numbers

    model = media_model(kind)
    batch = media_batch(model, **IMAGES)
    batch["input_ids"][0, 9] = 5
    assert on_ring(model, 2, message) == [message(model)] * 2


def test_a_bad_id_is_an_error_on_every_rank():
    def play(model):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            model(**batch)

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    batch["input_ids"][0, 0] = 1000
    on_ring(model, 2, play)


def test_dropout_in_an_encoder_leaves_the_ranks_random_state_equal():
    model = media_model("llava")
    model.model.multi_modal_projector.act = nn.Dropout(0.5)
    batch = media_batch(model, images=[1, 1, 1])
    (first, one), (second, other) = on_ring(model, 2, lambda model: (model(**batch).loss, torch.rand(())))
    assert (first, one) == (second, other)


def check_compiled():
    plain = media_model("qwen3_vl")
    model = ringspan.parallelize(media_model("qwen3_vl"), ringspan.init_mesh(cp=2), "ddp")
    compiled = torch.compile(model, backend="eager")
    for media in BOTH, IMAGES:
        batch = media_batch(plain, **media)
        assert_same(step(model, lambda _, batch=batch: compiled(**batch).loss), step(plain, batch))


@pytest.mark.slow
def test_a_compiled_model(fresh_ranks):
    fresh_ranks(2, check_compiled)


@pytest.mark.slow
def test_the_benchmark_finds_even_shares():
    assert all(1 <= result.values["ringspan"] <= 1.3 for result in encoders(quick=True))


def check_other_settings(setting):
    plain = media_model("qwen3_vl")
    batch, in_bf16 = media_batch(plain, **BOTH), setting == "bf16"
    mesh = ringspan.init_mesh(cp=2, tp=1 if in_bf16 else 2)
    model = ringspan.parallelize(media_model("qwen3_vl"), mesh, compute_dtype=torch.bfloat16 if in_bf16 else None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*every rank runs the encoders")
        assert_same(step(model, batch), step(plain, batch), 0.1 if in_bf16 else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "setting"), [(2, "bf16"), (4, "tp")])
def test_in_half_precision_and_with_split_weights(ranks, world, setting):
    ranks(world, check_other_settings, setting)
