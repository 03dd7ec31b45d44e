"""Position IDs cut a row into documents exactly where the plain model cuts it."""

import pytest
import torch

from tests.support.breadth import cases
from tests.support.models import assert_exact, plain_batch, tiny_model

COLUMNS = torch.arange(40)
POSITIONS = {
    "repeated": COLUMNS // 2,
    "fractional": COLUMNS / 4,
    "constant": COLUMNS * 0,
    "strided": COLUMNS * 3,
    "jumping": COLUMNS + 100 * (COLUMNS >= 17),
    "reversed": 39 - COLUMNS,
    "shuffled": torch.randperm(40, generator=torch.Generator().manual_seed(0)),
    "middle last": torch.cat([COLUMNS[:10], COLUMNS[25:], COLUMNS[10:25]]),
}


@pytest.mark.parametrize(
    ("positions", "use_cache"),
    cases(POSITIONS, [None, False], quick=[*((name, None) for name in POSITIONS), ("repeated", False)]),
)
def test_positions_that_never_restart(positions, use_cache):
    """transformers takes any step but 1 for a new document, but only if it keeps no K/V cache."""
    assert_exact(tiny_model(), plain_batch() | {"position_ids": POSITIONS[positions][None], "use_cache": use_cache}, 3)


@pytest.mark.parametrize(
    "documents",
    [
        [COLUMNS[20:], COLUMNS[:20]],  # the first goes on from another row
        [COLUMNS[3:23], COLUMNS[7:27]],
        [torch.cat([COLUMNS[:5], COLUMNS[12:20], COLUMNS[5:12]])] * 2,
    ],
)
def test_restarts_cut_although_the_plain_model_keeps_a_cache(documents):
    batch = plain_batch() | {"position_ids": torch.cat(documents)[None]}
    visible = torch.block_diag(torch.ones(20, 20), torch.ones(20, 20)).tril()
    assert_exact(tiny_model(), batch, cp=2, reference=batch | {"attention_mask": visible.log()[None, None]})


def test_checkpointing_turns_the_cache_off():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    assert_exact(model, plain_batch() | {"position_ids": POSITIONS["jumping"][None]}, cp=2)


@pytest.mark.parametrize("use_cache", [None, False])
def test_flash_attention_cuts_only_where_positions_restart(use_cache):
    positions = torch.cat([POSITIONS["jumping"][:30], COLUMNS[:10]])[None]
    batch = plain_batch() | {"position_ids": positions, "use_cache": use_cache}
    visible = torch.block_diag(torch.ones(30, 30), torch.ones(10, 10)).tril()

    def as_loaded_with_flash_attention(model):
        model.config._attn_implementation_internal = "flash_attention_2"  # the package needs a GPU
        return model(**batch).loss

    reference = batch | {"attention_mask": visible.log()[None, None]}
    assert_exact(tiny_model(), as_loaded_with_flash_attention, cp=2, reference=reference)
