"""Vision-language models whose ranks and replicas get different media, or text alone."""

import copy
import warnings
from itertools import product

import deepspeed
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import ringspan
from tests.integrations.common import BACKENDS, weights, zero_config
from tests.support.breadth import cases, slow
from tests.support.media import media_batch, media_model
from tests.support.models import assert_same, switch_modes
from tests.sweep.checks import family_model

ADAMW = {"lr": 0.01, "weight_decay": 0.5, "eps": 1.0}  # a large eps, or Adam would hide a gradient's scale


def is_encoder(name):
    return "language_model" not in name and "lm_head" not in name


def stepper(model, backend, cp, **settings):
    """A function that trains on one batch."""
    if backend in ("ddp", "fsdp"):
        ringspan.parallelize(model, ringspan.init_mesh(cp=cp), backend)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], **ADAMW)
    if backend.startswith("zero"):
        ringspan.enable()
        config = zero_config(int(backend[-1]), cp, train_micro_batch_size_per_gpu=1, **settings)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        return lambda batch: (engine.backward(engine(**batch).loss), engine.step())

    def step(*batches):
        (sum(model(**batch).loss for batch in batches) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def check_training(folder, backend, kind, turns, frozen=(False,)):
    """Each turn names a batch for each replica."""
    cp = dist.get_world_size() // len(turns[0])
    for freezes in frozen:
        plain, batches = family_model(kind)
        for name, weight in plain.named_parameters():
            weight.requires_grad_(not (freezes and is_encoder(name)))
        model, start = copy.deepcopy(plain), weights(plain)
        plain_step, ring_step = stepper(plain, "", 1), stepper(model, backend, cp)
        for names in turns:
            plain_step(*(batches[name] for name in names))
            ring_step(batches[names[dist.get_rank() // cp]])
        result = weights(model)
        assert_same(result, weights(plain))
        if not any("image" in names for names in turns):
            assert all(result[name].equal(start[name]) for name in filter(is_encoder, start))


KINDS = ["gemma4", "mistral3", "llava_next", "internvl"]


@pytest.mark.parametrize(
    ("backend", "kind"),
    cases(["ddp", "fsdp", "zero2", "zero3"], KINDS, quick=[]),
)
def test_text_alone_with_encoders_frozen_or_not(job, backend, kind):
    job(4, check_training, backend, kind, [("plain", "padded")], frozen=(False, True))


@pytest.mark.parametrize(("backend", "kind"), cases(BACKENDS, ["llava"], quick=[("zero2", "llava")]))
def test_an_idle_encoder_does_not_move(job, backend, kind):
    job(2, check_training, backend, kind, [("plain",)] * 3)


def check_half_precision(folder, is_flat):
    """DeepSpeed keeps one fp32 buffer for each group if it knows the optimizer to be fused, and else one per weight."""
    if is_flat:
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
    model, batches = family_model("llava")
    step = stepper(model, "zero0", 2, bf16={"enabled": True})
    step(batches["image"] | {"pixel_values": batches["image"]["pixel_values"].bfloat16()})
    before = weights(model)
    step(batches["plain"])
    moved = {name for name, weight in weights(model).items() if not weight.equal(before[name])}
    assert moved and not any(map(is_encoder, moved))


@pytest.mark.slow
@pytest.mark.parametrize("is_flat", [False, True])
def test_an_idle_encoder_does_not_move_in_half_precision_without_zero(job, is_flat):
    job(2, check_half_precision, is_flat)


@pytest.mark.parametrize(("backend", "kind"), cases(BACKENDS, ["llava"], quick=[]))
def test_an_encoder_rests_once_the_images_end(job, backend, kind):
    job(4, check_training, backend, kind, [("image", "plain"), ("plain", "image"), ("plain", "plain")])


@pytest.mark.parametrize("backend", [slow("ddp"), slow("fsdp")])
def test_an_encoder_that_is_never_used_stays_still_beside_one_that_is(job, backend):
    if "image" not in family_model("video_llava")[1]:
        pytest.skip("this version's tiny Video-LLaVA takes no made-up image")
    job(2, check_training, backend, "video_llava", [("plain", "plain"), ("image", "plain")])


MEDIA = {
    "text": {},
    "one image": {"images": [2]},
    "images": {"images": [1, 3, 2]},
    "video": {"videos": [3]},
    "both": {"images": [2], "videos": [2, 2], "rows": 2},
}
TURNS = [("both", "text"), ("one image", "video"), ("text", "images"), ("text", "text")]


def held_as(model, way):
    if way == "frozen":
        for name, weight in model.named_parameters():
            weight.requires_grad_(not is_encoder(name))
    if way == "lora":
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False))
    if way != "plain":
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    return model


def check_mixed_media(folder, backend, kind, way, cp=2):
    replicas, replica = dist.get_world_size() // cp, dist.get_rank() // cp
    plain = media_model(kind)
    batches = {name: media_batch(plain, **media) for name, media in MEDIA.items()}
    if kind == "gemma4":
        batches["both"] = media_batch(plain, **MEDIA["both"], clips=[20, 9, 14])
    plain = held_as(plain, way)
    model = copy.deepcopy(plain)
    if way == "hooked" and dist.get_rank() == 0:  # its ring runs whole, beside one that could deal
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    plain_step, ring_step = stepper(plain, "", 1), stepper(model, backend, cp)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if way == "hooked" else "error", ".*every rank runs the encoders")
        for names in TURNS:
            plain_step(*(batches[name] for name in names[:replicas]))
            ring_step(batches[names[replica]])
            switch_modes(model)
        assert_same(trained := weights(model), weights(plain))
        plain.load_state_dict(trained, strict=False)  # so that the loss shows the evaluation's error alone
        with torch.no_grad():
            losses = [each.eval()(**batches[TURNS[0][replica]]).loss for each in (model, plain)]
    torch.testing.assert_close(*losses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "way"),
    list(
        product(["ddp", "fsdp", "zero2", "zero3"], ["plain", "checkpointed", "reentrant", "frozen", "lora", "hooked"])
    ),
)
def test_any_mix_of_media_across_ranks_and_replicas(job, backend, way):
    if (backend, way) == ("ddp", "reentrant"):
        pytest.skip("with or without a ring, DDP refuses an encoder that reentrant checkpointing runs twice")
    job(4, check_mixed_media, backend, "qwen3_vl", way)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
@pytest.mark.parametrize(
    ("world", "kind", "way"),
    [
        (2, "qwen3_vl", "checkpointed"),
        (2, "llava_onevision", "plain"),
        (4, "llava_onevision", "checkpointed"),
        (4, "llava_onevision", "frozen"),
        (4, "gemma4", "plain"),
    ],
)
def test_one_ring_and_other_encoders(job, backend, world, kind, way):
    job(world, check_mixed_media, backend, kind, way)
