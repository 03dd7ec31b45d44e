"""Which kernel runs, and what happens to one that is wrong."""

import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ringspan import Layout, UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan.kernels import FLASH_2, FLASH_3, choose_kernel
from ringspan.kernels.base import Scoring
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from tests.support.flash_stand_in import MODULES

pytestmark = pytest.mark.filterwarnings("error:ringspan skips")
ALL = ["flash2", "flash3", "flash4"]


def chosen(docs=(1024,), window=None, dtype=torch.bfloat16, dim=16, name="auto", device="cpu", **scoring):
    plan = make_plan(Layout.zigzag(docs, 2), Mask.documents(docs, window=window), 0)
    q = torch.empty(1, 8, 2, dim, dtype=dtype, device=device)
    return choose_kernel(q, q, Scoring(0.25, **scoring), name, plan.all_tiles).name


@pytest.mark.parametrize(
    ("generation", "packages", "call", "expected"),
    [
        (9, ALL, {}, "flash3"),
        (9, ["flash2", "flash4"], {}, "flash4"),
        (9, ["flash2"], {}, "cudnn"),
        (9, [], {"docs": [256] * 4}, "flash"),
        (9, [], {"docs": [1000]}, "cudnn"),
        (9, [], {"docs": [200]}, "flash"),
        (9, [], {"window": 256}, "flash"),
        (9, [], {"dim": 256}, "flash"),
        (9, [], {"softcap": 30.0}, "tiled"),
        (9, ALL, {"dropout": 0.1}, "tiled"),
        (9, ALL, {"dtype": torch.float32}, "efficient"),
        (9, ALL, {"dim": 264}, "efficient"),
        (9, ALL, {"name": "cudnn"}, "cudnn"),
        (10, ALL, {}, "flash4"),
        (10, [], {}, "cudnn"),
        (8, ALL, {}, "flash"),
        (8, ALL, {"softcap": 30.0}, "flash2"),
        (12, ALL, {}, "flash"),
        (7, ALL, {"dtype": torch.float16}, "efficient"),
        (0, ALL, {}, "cpu"),
    ],
)
def test_the_fastest_kernel_that_supports_the_call_wins(pretend_gpu, generation, packages, call, expected):
    pretend_gpu(generation, packages)
    assert chosen(**call) == expected


def test_a_named_kernel_that_cannot_run_the_call_is_refused(pretend_gpu):
    pretend_gpu(9)
    with pytest.raises(UnsupportedError, match=r"'cudnn'.*one of: flash, efficient"):
        chosen(name="cudnn", window=256)


def test_a_package_is_found_by_its_metadata(tmp_path, monkeypatch):
    (tmp_path / "flash_attn_3-3.0.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert replace(FLASH_3).installed and not replace(FLASH_2).installed


def _base_two_lse(function, *operands, **keywords):
    out, lse, *_ = function(*operands, **keywords)
    return out, lse * 1.4427


def _own_lse(function, *operands, **keywords):
    """A backward that trusts the block's own softmax, and not the ring's."""
    shared = {name: value for name, value in keywords.items() if "seqlen" in name or "window" in name}
    shared |= {name: keywords[name] for name in ("softmax_scale", "softcap", "is_causal")}
    _, lse, *_ = FLASH3_OPS.fwd(keywords["q"], keywords["k"], keywords["v"], num_splits=1, **shared)
    return function(**keywords | {"softmax_lse": lse})


def _changed(**changes):
    return lambda function, *operands, **keywords: function(*operands, **keywords | changes)


def _wider_window(function, *operands, window_size_left, **keywords):
    return function(*operands, window_size_left=window_size_left + (window_size_left >= 0), **keywords)


FLASH3_OPS = MODULES["flash_attn_interface"].torch.ops.flash_attn_3


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("fwd", _base_two_lse),
        ("fwd", _wider_window),
        ("fwd", _changed(softcap=0.0)),
        ("fwd", _changed(softmax_scale=0.25)),
        ("fwd", _changed(renamed_keyword=1)),
        ("bwd", _own_lse),
        ("bwd", _wider_window),
        ("bwd", _changed(softcap=0.0)),
        ("bwd", _changed(softmax_scale=torch.nan)),
    ],
)
def test_a_wrong_kernel_is_skipped_with_one_warning(pretend_gpu, monkeypatch, op, fault):
    pretend_gpu(9, ["flash2", "flash3"])
    right = getattr(FLASH3_OPS, op)
    monkeypatch.setattr(FLASH3_OPS, op, lambda *operands, **keywords: fault(right, *operands, **keywords))
    with pytest.warns(UserWarning, match="skips the flash3 kernel") as caught:
        assert play_ring(3, lambda _: chosen(softcap=30.0)) == ["flash2"] * 3
    assert len(caught) == 1
    with pytest.raises(UnsupportedError, match="flash3"):
        chosen(softcap=30.0, name="flash3")


def test_a_package_that_does_not_import_is_skipped(pretend_gpu, monkeypatch):
    pretend_gpu(9, ["flash3"])
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    with pytest.warns(UserWarning, match="flash3.*ModuleNotFoundError"):
        assert chosen() == "cudnn"


def test_the_self_check_and_its_caller_do_not_affect_each_other(pretend_gpu):
    pretend_gpu(9)
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        assert chosen(dtype=torch.float32) == "efficient"
    assert torch.equal(torch.get_rng_state(), state)
    assert not any("attention" in event.name for event in profile.events())


def test_a_gpu_that_falls_to_the_tiled_kernel_says_so_once():
    q = SimpleNamespace(device=torch.device("mps"), dtype=torch.float32, shape=(1, 8, 2, 16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert choose_kernel(q, q, Scoring(1.0), "tiled").name == chosen(dropout=0.1) == "tiled"
        assert not caught
        assert {choose_kernel(q, q, Scoring(1.0, dropout=0.1, seed=seed)).name for seed in range(3)} == {"tiled"}
    assert ["much slower" in str(warning.message) for warning in caught] == [True]
