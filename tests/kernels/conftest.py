import sys

import pytest
import torch

from ringspan import kernels
from ringspan.kernels import FLASH_2, FLASH_3, FLASH_4, FLASH_MLA, FLEX, LISTED, self_check
from tests.support import dense_stand_in, flash_stand_in, hub_stand_in, sparse_stand_in


@pytest.fixture
def hub(monkeypatch):
    """Takes the place of the `kernels` package, so that no test downloads anything. It has loaded nothing yet."""
    monkeypatch.setitem(sys.modules, "kernels", package := hub_stand_in.KernelsPackage())
    monkeypatch.setattr(FLASH_3, "hub_build", None)
    return package


@pytest.fixture
def pretend_gpu(monkeypatch, hub):
    """`pretend_gpu(9, ["flash3"])` makes the CPU a Hopper with that package, on which nothing is checked yet."""

    def pretend(generation, packages=()):
        monkeypatch.setattr(kernels, "generation", lambda device: generation)
        for package in FLASH_2, FLASH_3, FLASH_4, FLASH_MLA, FLEX, LISTED:
            monkeypatch.setattr(package, "installed", package.name in packages)

    monkeypatch.setattr(self_check, "_verdicts", {})
    for name, module in (flash_stand_in.MODULES | sparse_stand_in.MODULES).items():
        monkeypatch.setitem(sys.modules, name, module)
    library = torch.library.Library("aten", "IMPL")
    for name, body in (flash_stand_in.ATEN_OPS | dense_stand_in.ATEN_OPS).items():
        library.impl(name, body, "CPU")
    yield pretend
    library._destroy()
