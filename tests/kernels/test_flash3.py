"""What only FlashAttention 3 has: builds from the hub, and room for transfers."""

import sys
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch

from ringspan import UnsupportedError
from ringspan.comm.nccl import SMS_FOR_TRANSFERS
from ringspan.kernels import FLASH_3, choose_kernel
from ringspan.kernels.base import Scoring
from ringspan.schedule.tiles import Tile, Tiles
from tests.kernels.test_choice import chosen
from tests.kernels.test_gpu_kernels import DOCS, assert_exact
from tests.support import hub_stand_in
from tests.support.flash_stand_in import MODULES

pytestmark = pytest.mark.filterwarnings("error:ringspan skips")
Q, SCORING = torch.ones(1, 8, 2, 16, dtype=torch.bfloat16), Scoring(0.25)
UPSTREAM, FORK = "kernels-community/flash-attn3", "kernels-community/vllm-flash-attn3"


def forward_and_backward(kernel, leaves_room):
    tiles = Tiles.of([Tile(0, 8, 0, 8, -7, 0)], leaves_room)
    (call,) = kernel.calls(tiles, 1, Q.device)
    kernel.backward(call, Q, Q, Q, Q, *kernel.forward(call, Q, Q, Q, SCORING), SCORING)


@pytest.mark.parametrize("source", ["package", UPSTREAM, FORK])
def test_room_is_left_where_the_tiles_ask(pretend_gpu, hub, monkeypatch, source):
    pretend_gpu(9, ["flash3"] if source == "package" else [])
    if source != "package":
        hub.get_kernel(source, version=1)
    ops = MODULES["flash_attn_interface"].torch.ops.flash_attn_3  # the hub's stand-ins end in these too
    for name in "fwd", "bwd":
        monkeypatch.setattr(ops, name, Mock(wraps=getattr(ops, name)))
    for leaves_room, margin in (False, 0), (True, SMS_FOR_TRANSFERS):
        forward_and_backward(choose_kernel(Q, Q, SCORING), leaves_room)
        assert ops.fwd.call_args.kwargs["sm_margin"] == ops.bwd.call_args.kwargs["sm_margin"] == margin


@pytest.mark.parametrize("name", ["flash", "flash2", "flash4"])
def test_the_other_kernels_are_given_no_margin(pretend_gpu, name):
    """Their stand-ins refuse a keyword that they do not know."""
    pretend_gpu(9, [name])
    forward_and_backward(choose_kernel(Q, Q, SCORING, name), leaves_room=True)


@pytest.mark.parametrize("repository", [UPSTREAM, FORK])
def test_a_hub_build_is_used_once_the_process_has_loaded_it(pretend_gpu, hub, repository):
    pretend_gpu(9)
    hub.get_kernel("kernels-community/activation", version=1)
    assert chosen() == "cudnn"
    hub.get_kernel(repository, version=1)
    assert chosen() == "flash3"
    assert_exact("flash3", DOCS, 2, {}, window=30)
    assert len(hub.requests) == 2, "ringspan fetched something"


def test_the_build_that_was_checked_is_kept(pretend_gpu, hub):
    pretend_gpu(9)
    fork = hub.get_kernel(FORK, version=1)
    assert chosen() == "flash3"
    hub.get_kernel(UPSTREAM, version=2)
    assert chosen() == "flash3" and FLASH_3.hub_build is fork


def test_naming_the_kernel_fetches_it_once(pretend_gpu, hub):
    pretend_gpu(9)
    assert chosen(name="flash3") == chosen(name="flash3") == "flash3"
    assert hub.requests == [(UPSTREAM, 2)]


def test_nothing_is_fetched_beside_the_package(pretend_gpu, hub):
    pretend_gpu(9, ["flash3"])
    assert chosen(name="flash3") == "flash3" and not hub.requests


@pytest.mark.parametrize(("generation", "call"), [(8, {}), (9, {"dtype": torch.float32}), (9, {"dropout": 0.1})])
def test_nothing_is_fetched_for_a_call_that_it_could_not_run(pretend_gpu, hub, generation, call):
    pretend_gpu(generation)
    with pytest.raises(UnsupportedError, match="No kernel named 'flash3'"):
        chosen(name="flash3", **call)
    assert not hub.requests


@pytest.mark.parametrize("module", [None, ModuleType("kernels")], ids=["missing", "the user's own"])
def test_without_the_kernels_package_only_naming_it_is_an_error(pretend_gpu, monkeypatch, module):
    pretend_gpu(9)
    monkeypatch.setitem(sys.modules, "kernels", module)
    assert chosen() == "cudnn"
    with pytest.raises(UnsupportedError, match="install the package kernels"):
        chosen(name="flash3")


def test_a_failed_download_is_refused_with_its_reason(pretend_gpu, hub):
    pretend_gpu(9)
    hub.get_kernel = Mock(side_effect=FileNotFoundError("no build variant"))
    with pytest.raises(UnsupportedError, match=f"{UPSTREAM}.*no build variant"):
        chosen(name="flash3")


def test_a_hub_build_with_an_unknown_argument_fails_its_self_check(pretend_gpu, hub, monkeypatch):
    pretend_gpu(9)
    changed = {op: ["int new", *arguments] for op, arguments in hub_stand_in.SCHEMAS["flash_attn3"].items()}
    monkeypatch.setitem(hub_stand_in.SCHEMAS, "changed", changed)
    monkeypatch.setattr(FLASH_3, "hub_build", hub_stand_in.build("changed"))
    with pytest.warns(UserWarning, match="skips the flash3 kernel"):
        assert chosen() == "cudnn"
