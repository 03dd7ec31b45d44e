"""Vision-language models that get text alone."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist

import ringspan
from tests.frameworks.common import BACKENDS, weights, zero_config
from tests.support.breadth import cases, slow
from tests.support.models import assert_same
from tests.sweep.checks import family_model

ADAMW = {"lr": 0.01, "weight_decay": 0.5, "eps": 1.0}  # a large eps, or Adam would hide a gradient's scale


def is_tower(name):
    return "language_model" not in name and "lm_head" not in name


def stepper(model, backend, cp):
    """A function that trains on one batch."""
    if backend in ("ddp", "fsdp"):
        ringspan.parallelize(model, ringspan.init_mesh(cp=cp), backend)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], **ADAMW)
    if backend.startswith("zero"):
        ringspan.enable()
        config = zero_config(int(backend[-1]), cp, train_micro_batch_size_per_gpu=1)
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
            weight.requires_grad_(not (freezes and is_tower(name)))
        model, start = copy.deepcopy(plain), weights(plain)
        plain_step, ring_step = stepper(plain, "", 1), stepper(model, backend, cp)
        for names in turns:
            plain_step(*(batches[name] for name in names))
            ring_step(batches[names[dist.get_rank() // cp]])
        result = weights(model)
        assert_same(result, weights(plain))
        if not any("image" in names for names in turns):
            assert all(result[name].equal(start[name]) for name in filter(is_tower, start))


KINDS = ["gemma4", "mistral3", "llava_next", "internvl"]


@pytest.mark.parametrize(
    ("backend", "kind"),
    cases(["ddp", "fsdp", "zero2", "zero3"], KINDS, quick=[("zero2", "mistral3")]),
)
def test_text_alone_with_towers_frozen_or_not(job, backend, kind):
    job(4, check_training, backend, kind, [("plain", "padded")], frozen=(False, True))


@pytest.mark.parametrize(("backend", "kind"), cases(BACKENDS, ["llava"], quick=[("fsdp", "llava"), ("zero2", "llava")]))
def test_an_idle_tower_does_not_move(job, backend, kind):
    job(2, check_training, backend, kind, [("plain",)] * 3)


@pytest.mark.parametrize(("backend", "kind"), cases(BACKENDS, ["llava"], quick=[("ddp", "llava")]))
def test_a_tower_rests_once_the_images_end(job, backend, kind):
    job(4, check_training, backend, kind, [("image", "plain"), ("plain", "image"), ("plain", "plain")])


@pytest.mark.parametrize("backend", [slow("ddp"), "fsdp"])
def test_a_tower_that_is_never_used_stays_still_beside_one_that_is(job, backend):
    if "image" not in family_model("video_llava")[1]:
        pytest.skip("this version's tiny Video-LLaVA takes no made-up image")
    job(2, check_training, backend, "video_llava", [("plain", "plain"), ("image", "plain")])
