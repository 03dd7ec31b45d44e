"""Research code in and around the layers gives the loss and the gradients of one process."""

import pytest
import torch

from tests.general.edits import EDITS
from tests.support.breadth import cases
from tests.support.models import assert_exact, packed_batch, padded_batch, plain_batch, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")

BATCHES = {
    "rows": lambda: plain_batch(3, 23),
    "one row": lambda: plain_batch(1, 41),
    "packed": lambda: packed_batch([9, 1, 30]),
    "right": lambda: padded_batch([21, 8, 13], "right"),
    "left": lambda: padded_batch([21, 8, 13], "left"),
}


def assert_edit_is_exact(name, batch, cp=3, attention="sdpa", reentrant=None, **options):
    model = tiny_model(attention=attention)
    term = EDITS[name](model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss(model):
        torch.manual_seed(5)
        return model(**BATCHES[batch]()).loss + (term(model) if term else 0)

    assert_exact(model, loss, cp, **options)


IN_TURNS = [(name, list(BATCHES)[number % len(BATCHES)]) for number, name in enumerate(EDITS)]


@pytest.mark.parametrize(("name", "batch"), cases(EDITS, BATCHES, quick=IN_TURNS))
def test_an_edit(name, batch):
    assert_edit_is_exact(name, batch)


@pytest.mark.parametrize(
    ("name", "reentrant"),
    cases(
        EDITS,
        [False, True],
        quick=[("a_subclassed_mlp", False), ("sdpa_with_the_models_mask", True), ("drop_path", False)],
    ),
)
def test_an_edit_under_checkpointing(name, reentrant):
    if reentrant and EDITS[name](tiny_model()):
        pytest.skip("a tensor that is kept inside a reentrant checkpoint has no gradient in one process either")
    assert_edit_is_exact(name, "rows", cp=2, reentrant=reentrant, offload=True, tile_tokens=8)


@pytest.mark.parametrize("name", ["a_hook_on_the_keys", "steering_through_a_hook", "sdpa_with_the_models_mask"])
def test_an_edit_with_eager_attention(name):
    assert_edit_is_exact(name, "right", attention="eager")
