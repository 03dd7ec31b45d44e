"""The kernel that docs/kernels.md shows, under the test that the page gives for it."""

import re

import pytest

from ringspan import kernels
from tests.support.files import ROOT


@pytest.mark.parametrize("mask", [{}, {"causal": False}, {"window": 5}])
def test_the_example_kernel_passes_its_test(mask, monkeypatch):
    guide = (ROOT / "docs/kernels.md").read_text().partition("## Adding a kernel")[2]
    module, test = re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    names = {}
    exec(module + test, names)
    monkeypatch.setattr(kernels, "KERNELS", [*kernels.KERNELS, names["ExampleKernel"]()])
    names["test_the_example_kernel_is_exact"](mask)  # it asserts the output and all gradients
