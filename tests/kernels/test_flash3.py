"""What only FlashAttention 3 has: room for transfers."""

from unittest.mock import Mock

import pytest
import torch

from ringspan.kernels import choose_kernel
from ringspan.kernels.base import Scoring
from ringspan.kernels.flash3 import SMS_FOR_TRANSFERS
from ringspan.schedule.tiles import Tile, Tiles
from tests.support.flash_stand_in import MODULES

pytestmark = pytest.mark.filterwarnings("error:ringspan skips")
Q, SCORING = torch.ones(1, 8, 2, 16, dtype=torch.bfloat16), Scoring(0.25)


def forward_and_backward(kernel, leaves_room):
    tiles = Tiles(torch.tensor([Tile(0, 8, 0, 8, -7, 0)]), owner=0, leaves_room=leaves_room)
    (call,) = kernel.calls(tiles, 1, Q.device)
    kernel.backward(call, Q, Q, Q, Q, *kernel.forward(call, Q, Q, Q, SCORING), SCORING)


@pytest.mark.parametrize(("leaves_room", "margin"), [(False, 0), (True, SMS_FOR_TRANSFERS)])
def test_the_package_leaves_room_where_the_tiles_ask(pretend_gpu, monkeypatch, leaves_room, margin):
    pretend_gpu(9, ["flash3"])
    ops = MODULES["flash_attn_interface"].torch.ops.flash_attn_3
    for name in "fwd", "bwd":
        monkeypatch.setattr(ops, name, Mock(wraps=getattr(ops, name)))
    forward_and_backward(choose_kernel(Q, Q, SCORING), leaves_room)
    assert ops.fwd.call_args.kwargs["sm_margin"] == ops.bwd.call_args.kwargs["sm_margin"] == margin


@pytest.mark.parametrize("name", ["flash", "flash2", "flash4"])
def test_the_other_kernels_are_given_no_margin(pretend_gpu, name):
    """Their stand-ins refuse a keyword that they do not know."""
    pretend_gpu(9, [name])
    forward_and_backward(choose_kernel(Q, Q, SCORING, name), leaves_room=True)
