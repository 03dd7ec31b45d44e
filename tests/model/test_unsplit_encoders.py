"""Calls whose encoders cannot be dealt."""

import warnings
from types import MethodType

import pytest
from torch import nn

from ringspan_patches.model.on_ring import ring_of
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import assert_same, mean, on_ring, step

IMAGES = {"images": [1, 3, 2, 1, 2]}


def centred(features):
    return features - features.mean(0)


def with_a_hook(model, batch):
    model.model.multi_modal_projector.register_forward_hook(lambda module, args, output: centred(output))


def with_a_hook_on_one_rank(model, batch):
    if ring_of(model) and ring_of(model).transport.rank == 1:
        model.get_input_embeddings().register_forward_hook(lambda *_: None)


def with_a_batch_norm(model, batch):
    model.model.multi_modal_projector.act = nn.BatchNorm1d(16)


def with_its_own_method(model, batch):
    def get_image_features(self, pixel_values, **kwargs):
        return type(self).get_image_features(self, centred(pixel_values), **kwargs)

    model.model.get_image_features = MethodType(get_image_features, model.model)


def with_embeddings(model, batch):
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_a_hook, "has a hook on model.multi_modal_projector"),
        slow(with_a_hook_on_one_rank, "has a hook"),
        (with_a_batch_norm, "a BatchNorm1d, which may mix"),
        (with_its_own_method, "runs code of its own"),
        slow(with_embeddings, "is given 'inputs_embeds'"),
    ],
)
def test_an_encoder_that_cannot_be_split_runs_whole(change, cause):
    def play(model):
        inputs = dict(batch)
        change(model, inputs)
        return step(model, inputs)

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = on_ring(model, 2, play)
    said = [str(each.message) for each in caught if "runs the encoders" in str(each.message)]
    assert len(said) == 2  # once on each rank
    assert all(cause in message for message in said)
    assert_same(mean(results), play(model))
