"""Adding a kernel from outside, with the module, the entry point and the test that CONTRIBUTING.md shows."""

import re
import sys
import tomllib
from importlib import import_module

import pytest

import ringspan
from ringspan import Layout, kernels
from ringspan.kernels import self_check
from tests.support.dense import assert_equal, dense, random_inputs, ring
from tests.support.files import ROOT
from tests.support.manual import section

GUIDE = section("CONTRIBUTING.md", "## Adding a kernel")
MODULE = (ROOT / "tests/extension/gated_average/kernel.py").read_text()
PYPROJECT, TEST = re.findall(r"^```\w+\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
DOCS = [37, 2, 22]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The guide's module, with nothing registered or checked yet."""
    (tmp_path / "example_kernel.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kernels, "_registered", [])
    monkeypatch.setattr(self_check, "_verdicts", {})
    kernels._load_entry_points.cache_clear()
    yield import_module("example_kernel")
    del sys.modules["example_kernel"]
    kernels._load_entry_points.cache_clear()


def install(folder, **changes):
    """Write the metadata that pip would."""
    ((group, entries),) = tomllib.loads(PYPROJECT)["project"]["entry-points"].items()
    (info := folder / "example_kernel-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: example-kernel\nVersion: 1\n")
    lines = (f"{name} = {value}\n" for name, value in (entries | changes).items())
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(lines))


def assert_ring_is_exact(kernel="auto", **mask):
    inputs = random_inputs(sum(DOCS), batch=2, v_dim=4)
    assert_equal(ring(inputs, Layout.zigzag(DOCS, 3), kernel=kernel, **mask), dense(inputs, DOCS, **mask))


def watch(kernel):
    """A list that gets the arguments of each forward."""
    calls, forward = [], kernel.forward
    kernel.forward = lambda *args: calls.append(args) or forward(*args)
    return calls


@pytest.mark.filterwarnings("error:ringspan skips")
def test_an_installed_kernel_passes_the_guides_test(example, tmp_path):
    install(tmp_path)
    calls = watch(example.KERNEL)
    exec(TEST, names := {})
    names["test_the_example_kernel_is_exact"]()
    assert any(len(q) == 1 for _, q, *_ in calls), "the model lays its sequences end to end, unlike the self-check"


@pytest.mark.parametrize("mask", [{}, {"causal": False}, {"window": 5}])
def test_a_registered_kernel_is_preferred_unless_another_is_named(example, mask):
    calls = watch(example.KERNEL)
    ringspan.kernels.register(example.KERNEL)
    assert_ring_is_exact("example", **mask)  # this one has the self-check's calls too
    for name in "auto", "cpu":
        calls.clear()
        assert_ring_is_exact(name, **mask)
        assert bool(calls) == (name == "auto")


@pytest.mark.parametrize("fault", ["backward", "covers"])
def test_a_kernel_that_is_wrong_or_cannot_be_checked_is_skipped_on_the_cpu_too(example, fault):
    right = example.KERNEL.backward
    faults = {
        "backward": lambda *args: [1.01 * grad for grad in right(*args)],
        "covers": lambda all_tiles: len(all_tiles) > 1,  # a ring's plan, but none of the check's single steps
    }
    setattr(example.KERNEL, fault, faults[fault])
    ringspan.kernels.register(example.KERNEL)
    with pytest.warns(ringspan.PerformanceWarning, match="skips the example kernel"):
        assert_ring_is_exact()
    with pytest.raises(ringspan.UnsupportedError, match="'example'"):
        assert_ring_is_exact("example")


def test_a_taken_name_or_a_wrong_type_is_refused(example):
    for _ in range(2):
        ringspan.kernels.register(example.KERNEL)
    other = example.ExampleKernel()
    for name in "example", "flash", "gathered", "auto":
        other.name = name
        with pytest.raises(ValueError, match=f"{name!r} is taken"):
            ringspan.kernels.register(other)
    other.name = None
    for wrong in other, example.ExampleKernel, print:
        with pytest.raises(TypeError, match="Expected an instance"):
            ringspan.kernels.register(wrong)


def test_an_entry_point_that_does_not_import_is_skipped(example, tmp_path):
    install(tmp_path, broken="no_such_module:KERNEL")
    with pytest.warns(ringspan.PerformanceWarning, match="skips .broken = no_such_module") as caught:
        assert_ring_is_exact("example")
    assert len(caught) == 1


def test_a_wrong_entry_point_is_named(example, tmp_path):
    install(tmp_path, example="example_kernel:ExampleKernel")
    with pytest.raises(TypeError, match="example = example_kernel:ExampleKernel"):
        assert_ring_is_exact()
