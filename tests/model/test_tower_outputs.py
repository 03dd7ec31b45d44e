"""What a caller sees of towers that were dealt over a ring."""

import pytest
import torch
from accelerate.utils import convert_to_fp32
from transformers.trainer_pt_utils import nested_concat, nested_detach

from ringspan_patches.model.on_ring import ring_of
from tests.support.media import media_batch, media_model, shard_outputs
from tests.support.models import assert_same, mean, on_ring, step

pytestmark = pytest.mark.filterwarnings("error:.*every rank runs the towers")

IMAGES = {"images": [1, 3, 2, 1, 2]}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_loss_on_the_towers_outputs(sharded):
    def loss(model):
        outputs = (shard_outputs(model) if sharded and ring_of(model) else model)(**batch)
        return outputs.loss + sum(x.square().mean() for x in outputs.image_hidden_states)

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    assert_same(mean(on_ring(model, 2, lambda model: step(model, loss))), step(model, loss))


def test_libraries_that_walk_sharded_outputs_gather_nothing():
    def play(model):
        outputs = shard_outputs(model)(**batch)
        if ring_of(model).transport.rank == 0 and "image_outputs" in outputs:
            copied = nested_detach(convert_to_fp32(outputs).image_outputs)
            assert nested_concat(copied, copied) == {}
            with pytest.raises(ValueError, match="this copy of them cannot gather"):
                copied.pooler_output  # noqa: B018

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    on_ring(model, 2, play)


def test_what_one_rank_may_do_alone():
    def features(model):
        return torch.cat(list(model.get_image_features(batch["pixel_values"], return_dict=True).pooler_output))

    def play(model):
        outputs = model.eval()(**batch)
        if not ring_of(model) or ring_of(model).transport.rank == 0:
            generated = model.generate(**{**batch, "labels": None}, max_new_tokens=2, do_sample=False)
            return outputs.logits, outputs.image_hidden_states, features(model), generated

    model = media_model("llava")
    batch = media_batch(model, **IMAGES)
    torch.testing.assert_close(on_ring(model, 2, play)[0], play(model), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_outputs_as_a_tuple():
    def play(model):
        with torch.no_grad():
            return model.eval()(**batch, return_dict=False, use_cache=False)

    model = media_model("qwen3_vl")
    batch = media_batch(model, **IMAGES)
    torch.testing.assert_close(on_ring(model, 2, play), [play(model)] * 2, rtol=1e-4, atol=1e-4)
