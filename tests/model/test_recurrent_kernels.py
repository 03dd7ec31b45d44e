"""A recurrent kernel gets all documents in one call, but only if it is sure to keep them apart."""

import gc
import inspect
import sys
from functools import wraps

import pytest
import torch
from transformers.integrations import hub_kernels

from ringspan_patches.model.hybrid import mixers, spans
from ringspan_patches.model.hybrid.dispatch import honours
from ringspan_patches.model.hybrid.spans import Spans
from tests.model.test_batches import each_alone
from tests.model.test_hybrids import EXCHANGED, hybrid
from tests.support.breadth import cases, slow
from tests.support.models import assert_same, mean, on_ring, packed_batch, padded_batch, step
from tests.support.recurrent_stand_in import KERNELS, stand_in, torch_code, with_package

DOCS, CP = [9, 1, 2, 14], 3  # three ranks' channels are no multiples of 8
PACKED = packed_batch(DOCS) | {"cu_seq_lens_q": torch.tensor([0, *DOCS]).cumsum(0)}
CONVOLUTION, CPU = "causal_conv1d_fn", torch.device("cpu")


def home_of(model):
    return sys.modules[type(model).__module__]


def install_packages(model, monkeypatch):
    """Returns each kernel's list of calls."""
    home = home_of(model)
    calls = {name: [] for name in KERNELS if hasattr(home, name)}
    for name in calls:
        kernel = getattr(home, name)
        monkeypatch.setattr(home, name, with_package(name, kernel, stand_in(name, kernel, calls[name]), monkeypatch))
    return calls


def assert_ring_gives(expected, model, batch=PACKED):
    assert_same(mean(on_ring(model, CP, lambda model: step(model, batch))), expected)


@pytest.mark.parametrize(
    ("kind", "recomputes"), cases(EXCHANGED, [False, True], quick=[("qwen3_5_text", False), ("bamba", True)])
)
def test_a_package_gets_all_documents_in_one_call(kind, recomputes, monkeypatch):
    model = hybrid(kind)
    expected = step(model, each_alone(PACKED, DOCS))
    calls = install_packages(model, monkeypatch)
    if recomputes:
        model.gradient_checkpointing_enable()
    assert_ring_gives(expected, model)
    layers = 2 if kind == "falcon_h1" else 1
    for boundaries in calls.values():
        assert len(boundaries) == CP * layers * (1 + recomputes)
        assert len(set(map(id, boundaries))) == CP, "each rank makes the tensor once"


@pytest.mark.slow
def test_padded_rows_are_one_call_too_and_the_batch_is_then_forgotten(monkeypatch):
    model, batch = hybrid("lfm2"), padded_batch([5, 11], "left")
    expected = step(model, batch)
    calls = install_packages(model, monkeypatch)
    before = set(map(id, mixers._scans.values()))
    assert_ring_gives(expected, model, batch)
    assert [seq_idx.tolist() for seq_idx in calls[CONVOLUTION]] == [[[0] * 5 + [1] * 11]] * CP
    gc.collect()
    assert set(map(id, mixers._scans.values())) <= before


@pytest.mark.slow
def test_a_call_that_would_be_too_large_is_cut_between_documents(monkeypatch):
    model = hybrid("lfm2")
    expected = step(model, each_alone(PACKED, DOCS))
    calls = install_packages(model, monkeypatch)
    monkeypatch.setattr(spans, "MAX_TOKENS", 12)
    assert_ring_gives(expected, model)
    assert sorted(seq_idx is None for seq_idx in calls[CONVOLUTION]) == [False] * CP + [True] * CP


@pytest.mark.parametrize(
    ("lengths", "values_per_token", "expected"),
    [
        ([3, 2, 4], 1024, [[3, 2, 4]]),
        ([3, 2, 9, 1, 1], 2**27, [[3, 2], [9], [1, 1]]),
        ([2**21, 5, 5], 8, [[2**21], [5, 5]]),
        ([1] * 501, 8, [[1] * 500, [1]]),
    ],
)
def test_the_limits_of_a_pack(lengths, values_per_token, expected):
    assert [pack.lengths for pack in Spans(lengths, CPU).together(values_per_token)] == expected


def test_no_boundary_is_read_back_from_the_device():
    """Meta tensors have no values, so that would raise."""
    (pack,) = Spans(DOCS, torch.device("meta")).together(8)
    assert pack.seq_idx.is_meta and (pack.seq_idx.shape, pack.seq_idx.dtype) == ((1, sum(DOCS)), torch.int32)


def test_only_a_package_that_will_run_and_names_the_keyword_is_trusted(monkeypatch):
    kernel = inspect.unwrap(getattr(home_of(hybrid("lfm2")), CONVOLUTION))
    function = stand_in(CONVOLUTION, kernel, [])
    installed = with_package(CONVOLUTION, kernel, function, monkeypatch)
    assert honours(installed, "seq_idx", CPU, {"activation": "silu"})
    assert not honours(installed, "seq_idx", CPU, {"dilation": 2})
    assert not honours(kernel, "seq_idx", CPU, {}), "the fallback"
    assert not honours(torch_code(kernel), "seq_idx", CPU, {})

    def causal_conv1d_fn(x, weight, bias=None, **ignored):
        """From a version without seq_idx."""

    assert not honours(with_package(CONVOLUTION, kernel, causal_conv1d_fn, monkeypatch), "seq_idx", CPU, {})
    users_wrapper = wraps(installed, updated=())(lambda *args, **ignored: installed(*args))
    assert not honours(users_wrapper, "seq_idx", CPU, {})
    if hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):  # older versions run a package on any device
        assert not honours(with_package(CONVOLUTION, kernel, function, monkeypatch, "cuda"), "seq_idx", CPU, {})
    monkeypatch.setattr(hub_kernels, "use_kernel_forward_from_hub", lambda name: lambda switch: switch)
    assert honours(with_package(CONVOLUTION, kernel, function, monkeypatch), "seq_idx", CPU, {}), "without `kernels`"


def hub_layer(kernel, calls, passes_seq_idx):
    function = stand_in(CONVOLUTION, kernel, calls)

    def passing(self, x, weight, bias=None, activation=None, **kwargs):
        return function(x, weight, bias, kwargs.pop("seq_idx", None), activation=activation)

    def dropping(self, x, weight, bias=None, activation=None, **kwargs):
        return function(x, weight, bias, activation=activation)

    forward = passing if passes_seq_idx else dropping
    forward.__signature__ = inspect.signature(type(kernel).forward)  # `kernels` insists on it
    return type(CONVOLUTION, (torch.nn.Module,), {"forward": forward})


@pytest.mark.parametrize(
    ("repository", "passes_seq_idx", "calls_per_rank"),
    [
        ("kernels-community/mamba-ssm", True, 1),
        slow("kernels-community/mamba-ssm", False, len(DOCS)),
        slow("someone/convolutions", True, len(DOCS)),
    ],
)
def test_only_a_known_hub_layer_gets_all_documents(repository, passes_seq_idx, calls_per_rank):
    kernels = pytest.importorskip("kernels", "0.19")  # older versions do not say where a layer came from
    model, calls = hybrid("lfm2"), []
    expected = step(model, each_alone(PACKED, DOCS))
    layer = hub_layer(inspect.unwrap(getattr(home_of(model), CONVOLUTION)), calls, passes_seq_idx)

    class NoDownload(kernels.LayerRepository):
        __eq__, __hash__ = object.__eq__, object.__hash__  # `kernels` keeps what equal repositories have loaded

        def load(self):
            return layer

    mapping = {CONVOLUTION: {"cpu": NoDownload(repository, layer_name=CONVOLUTION, version=1)}}

    def play(model):
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            return step(kernels.kernelize(model, mode=kernels.Mode.TRAINING), PACKED)

    assert_same(mean(on_ring(model, CP, play)), expected)
    assert len(calls) == CP * calls_per_rank
