"""A recurrent kernel gets all documents in one call, but only if it is sure to keep them apart."""

import gc
import inspect
import sys
from functools import wraps

import pytest
import torch

import ringspan
from ringspan_patches.features.recurrent import spans
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.features.recurrent.spans import Spans
from tests.model.test_batches import each_alone
from tests.model.test_hybrids import HYBRIDS, hybrid
from tests.model.test_state_passing import marked, take_only
from tests.support.breadth import cases, slow
from tests.support.generation import WITH_SCORES, assert_same_generation, prompts
from tests.support.models import assert_same, mean, on_ring, packed_batch, step
from tests.support.recurrent_stand_in import KERNELS, stand_in, with_package

DOCS, CP = [9, 1, 2, 14], 3
PACKED = packed_batch(DOCS) | {"cu_seq_lens_q": torch.tensor([0, *DOCS]).cumsum(0)}
PACKABLE = [kind for kind in HYBRIDS if kind != "mamba"]  # whose head never hands cu_seq_lens_q on
CONVOLUTION, MAMBA2, CPU = "causal_conv1d_fn", "mamba2_chunk_scan", torch.device("cpu")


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


def count_a_later_step(expected, model, calls, batch=PACKED):
    """Afterwards, `calls` has only those of the second step. The first one also checks the kernels."""
    assert_ring_gives(expected, model, batch)
    for each in calls.values():
        each.clear()
    assert_ring_gives(expected, model, batch)


@pytest.mark.parametrize(
    ("kind", "recomputes"), cases(PACKABLE, [False, True], quick=[("qwen3_5_text", False), ("bamba", True)])
)
def test_a_package_gets_all_documents_in_one_call(kind, recomputes, monkeypatch):
    model = hybrid(kind)
    expected = step(model, each_alone(PACKED, DOCS))
    calls = install_packages(model, monkeypatch)
    take_only("heads", monkeypatch)
    if recomputes:
        model.gradient_checkpointing_enable()
    count_a_later_step(expected, model, calls)
    forwards = CP * (2 if kind == "falcon_h1" else 1) * (1 + recomputes)
    assert calls.pop(CONVOLUTION) == [None] * forwards, "the halos keep the documents apart"
    for name, boundaries in calls.items():
        if name == "mamba_selective_scan":  # it takes no boundaries
            assert len(boundaries) == forwards * len(DOCS)
        else:
            assert len(boundaries) == forwards
            assert len(set(map(id, boundaries))) == CP, "each rank makes the tensor once"


@pytest.mark.parametrize("kind", ["qwen3_5_text", slow("kimi_linear"), slow("falcon_h1")])
def test_a_package_passes_states_on(kind, monkeypatch):
    """A delta rule gets a rank's whole documents in one call, and the segments of the others in a second."""
    model, (batch, reference) = hybrid(kind), marked([3, 22, 1, 2, 9, 3])
    expected = step(model, reference)
    calls = install_packages(model, monkeypatch)
    take_only("states", monkeypatch)
    count_a_later_step(expected, model, calls, batch)
    del calls[CONVOLUTION]
    (boundaries,) = calls.values()
    assert any(each is not None for each in boundaries)
    assert len(boundaries) <= 2 * CP or kind == "falcon_h1"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "bamba", "jamba"])
def test_a_package_gives_the_final_states(kind, monkeypatch):
    model, batch = hybrid(kind).eval(), prompts(21, 2, 13) | {"max_new_tokens": 3, **WITH_SCORES}
    expected = model.generate(**batch)
    install_packages(model, monkeypatch)
    if kind != "jamba":
        take_only("states", monkeypatch)
    for result in on_ring(model, CP, lambda own: ringspan.generate(own, **batch)):
        assert_same_generation(result, expected)


@pytest.mark.slow
def test_the_batch_is_forgotten():
    def scans():
        return {id(each) for each in gc.get_objects() if type(each) is Scan}

    before = scans()
    on_ring(hybrid("bamba"), CP, lambda model: step(model, PACKED))
    gc.collect()
    assert scans() <= before


@pytest.mark.slow
@pytest.mark.parametrize("way", ["states", "heads"])
def test_a_call_that_would_be_too_large_is_cut_between_documents(way, monkeypatch):
    model = hybrid("qwen3_5_text")
    expected = step(model, each_alone(PACKED, DOCS))
    calls = install_packages(model, monkeypatch)
    take_only(way, monkeypatch)
    monkeypatch.setattr(spans, "MAX_TOKENS", 5)
    count_a_later_step(expected, model, calls)
    assert all(len(each) > CP for each in calls.values())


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


def ignoring(function, keywords):
    return lambda *args, **kwargs: function(*args, **{name: x for name, x in kwargs.items() if name not in keywords})


def raising(function, keywords):
    def kernel(*args, **kwargs):
        assert all(kwargs.get(name) is None for name in keywords)
        return function(*args, **kwargs)

    return kernel


def ignoring_in_the_backward(function, keywords):
    def kernel(*args, **kwargs):
        right, leaky = function(*args, **kwargs), ignoring(function, keywords)(*args, **kwargs)
        return leaky + (right - leaky).detach()

    return kernel


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("qwen3_5_text", ignoring),
        ("bamba", ignoring_in_the_backward),
        *(slow("bamba", fault) for fault in (ignoring, raising)),
        slow("qwen3_5_text", raising),
    ],
)
def test_a_kernel_that_mixes_documents_gets_them_one_by_one(kind, fault, monkeypatch):
    model = hybrid(kind)
    expected = step(model, each_alone(PACKED, DOCS))
    home, calls = home_of(model), []
    name = MAMBA2 if kind == "bamba" else "torch_chunk_gated_delta_rule"
    function = stand_in(name, kernel := getattr(home, name), [])
    faulty = fault(function, ("cu_seqlens", "seq_idx"))

    @wraps(function)  # its signature has the keyword
    def in_the_package(*args, **kwargs):
        calls.append(kwargs)
        return faulty(*args, **kwargs)

    monkeypatch.setattr(home, name, with_package(name, kernel, in_the_package, monkeypatch))
    take_only("heads", monkeypatch)
    count_a_later_step(expected, model, {name: calls})
    assert len(calls) == CP * len(DOCS)


def test_the_check_leaves_no_trace_and_ignores_the_callers_modes(monkeypatch):
    model = hybrid("bamba")
    calls = install_packages(model, monkeypatch)[MAMBA2]
    take_only("heads", monkeypatch)

    def play(model):
        state = torch.get_rng_state()
        with torch.inference_mode():
            model(**PACKED)
        assert torch.equal(torch.get_rng_state(), state)

    on_ring(model, CP, play)
    assert [each is not None for each in calls] == [True, False, False] + [True] * CP, "the check, and then each rank"


def hub_layer(kernel, calls, passes_seq_idx):
    function = stand_in(MAMBA2, kernel, calls)

    def passing(self, *streams, chunk_size, D, dt_bias, dt_softplus, **kwargs):
        return function(*streams, chunk_size, D, dt_bias, kwargs.pop("seq_idx", None), dt_softplus)

    def dropping(self, *streams, chunk_size, D, dt_bias, dt_softplus, **kwargs):
        return function(*streams, chunk_size, D, dt_bias, None, dt_softplus)

    forward = passing if passes_seq_idx else dropping
    forward.__signature__ = inspect.signature(type(kernel).forward)  # `kernels` insists on it
    return type(function.__name__, (torch.nn.Module,), {"forward": forward})


def test_the_verdict_follows_hub_kernels_that_are_swapped_in_and_out(monkeypatch):
    kernels = pytest.importorskip("kernels", "0.19")
    model, calls = hybrid("bamba"), []
    expected = step(model, each_alone(PACKED, DOCS))
    take_only("heads", monkeypatch)

    class NoDownload(kernels.LayerRepository):
        __eq__, __hash__ = object.__eq__, object.__hash__  # `kernels` keeps what equal repositories have loaded

        def __init__(self, passes_seq_idx):
            self.layer = hub_layer(inspect.unwrap(getattr(home_of(model), MAMBA2)), calls, passes_seq_idx)
            super().__init__("someone/recurrences", layer_name=self.layer.__name__, version=1)

        def load(self):
            return self.layer

    passing, dropping = NoDownload(True), NoDownload(False)

    def play(model):
        results = []
        for repository in passing, None, dropping, passing:
            mapping = {repository.layer.__name__: {"cpu": repository}} if repository else {}
            with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
                results.append(step(kernels.kernelize(model, mode=kernels.Mode.TRAINING), PACKED))
        return results

    for results in zip(*on_ring(model, CP, play), strict=True):
        assert_same(mean(results), expected)
    checks = 2 * 3
    assert len(calls) == checks + CP * (1 + len(DOCS) + 1)
