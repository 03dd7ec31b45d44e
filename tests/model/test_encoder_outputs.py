"""What a caller sees of encoders that were dealt over a ring."""

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.utils._pytree import tree_leaves

from ringspan import UnsupportedError
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.on_ring import ring_of
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import assert_exact, assert_same, mean, on_ring, step

pytestmark = pytest.mark.filterwarnings("error:.*every rank runs the encoders")

IMAGES = {"images": [1, 3, 2, 1, 2]}


@pytest.mark.parametrize("outputs", ["whole", "sharded"])
@pytest.mark.parametrize("family", ["llava", slow("qwen3_vl"), slow("gemma3"), slow("mistral3")])
@pytest.mark.filterwarnings("error:.*cannot run on a rank's own tokens")
def test_a_loss_on_the_encoders_outputs(family, outputs):
    def loss(model):
        result = convert_to_fp32(model(**batch))  # as accelerate's mixed precision copies it
        of_the_encoder = result.get("image_outputs", result.get("image_hidden_states"))
        tensors = [x for x in tree_leaves(of_the_encoder) if x is not None and x.is_floating_point()]
        assert all(isinstance(x, ShardedTensor) == (outputs == "sharded" and bool(ring_of(model))) for x in tensors)
        return result.loss + sum(x.square().mean() for x in tensors)

    model = media_model(family)
    batch = media_batch(model, **IMAGES)
    assert_same(mean(on_ring(model, 2, lambda model: step(model, loss), outputs=outputs)), step(model, loss))


def test_watching_the_gradient_of_an_encoders_output_is_refused():
    def play(model):
        with pytest.raises(UnsupportedError, match="This output is a copy"):
            tree_leaves(model(**batch).image_hidden_states)[0].retain_grad()

    batch = media_batch(model := media_model("llava"), **IMAGES)
    on_ring(model, 2, play)


def test_a_keyword_that_adds_an_entry_to_the_encoders_output():
    model = media_model("qwen3_vl_moe")
    assert_exact(model, media_batch(model, images=[1, 2]) | {"output_router_logits": True}, 2)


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
