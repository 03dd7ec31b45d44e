import sys

import pytest
import torch

from ringspan import kernels
from ringspan.kernels import FLASH_2, FLASH_3, FLASH_4, self_check
from tests.support import dense_stand_in, flash_stand_in


@pytest.fixture
def pretend_gpu(monkeypatch):
    """`pretend_gpu(9, ["flash3"])` makes the CPU a Hopper with that package, on which nothing is checked yet."""

    def pretend(generation, packages=()):
        monkeypatch.setattr(kernels, "generation", lambda device: generation)
        for package in FLASH_2, FLASH_3, FLASH_4:
            monkeypatch.setattr(package, "installed", package.name in packages)

    monkeypatch.setattr(self_check, "_verdicts", {})
    for name, module in flash_stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    library = torch.library.Library("aten", "IMPL")
    for name, body in (flash_stand_in.ATEN_OPS | dense_stand_in.ATEN_OPS).items():
        library.impl(name, body, "CPU")
    yield pretend
    library._destroy()
