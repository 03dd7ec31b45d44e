"""What a layer on the ring costs the host, in operator calls and launches. A count does not depend on the clock."""

import pytest
import torch

from benchmarks.operators import TOKENS, Case, count, packed_row
from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan_patches.attach import attach
from tests.device.common import on_device, waits_of
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model

pytestmark = pytest.mark.simulated_only
ROW = packed_row(2 * TOKENS, seed=0)


@pytest.mark.parametrize(
    ("case", "layers", "most_launches", "most_calls"),
    [
        (Case("Llama", [2 * TOKENS]), 1, 1.35, 1.9),
        slow(Case("Gemma 3", ROW), 6, 1.25, 1.75),
        slow(Case("Qwen3.5", ROW), 4, 1.6, 1.7),
    ],
    ids=["Llama", "Gemma 3", "Qwen3.5"],
)
def test_a_layer_makes_few_more_calls_than_the_plain_models(case, layers, most_launches, most_calls, device):
    """The kinds of layer repeat after `layers`. A difference of two depths leaves out the work that is done once."""
    (ring, plain), (deeper_ring, deeper_plain) = count(case, layers), count(case, 2 * layers)
    assert 1 < (deeper_ring.launches - ring.launches) / (deeper_plain.launches - plain.launches) <= most_launches
    assert 1 < (deeper_ring.calls - ring.calls) / (deeper_plain.calls - plain.calls) <= most_calls


def test_a_mask_of_images_is_read_before_the_first_layer(device):
    """Gemma 3 has two masks, and each is first used by another layer."""
    model = media_model("gemma3")
    batch = on_device(media_batch(model))

    def play(transport):
        attach(model.to(device, torch.bfloat16), transport, Options())
        return waits_of(lambda: model(**batch).loss.backward())

    (waits,) = play_ring(1, play)
    assert waits.places and not waits.in_the_layers
