"""The kernels, and the choice among them."""

from typing import Any

from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Kernel, Scoring
from ringspan.kernels.cpu import CpuKernel
from ringspan.kernels.flash import FlashKernel
from ringspan.kernels.tiled import TiledKernel

KERNELS: list[Kernel[Any]] = [FlashKernel(), CpuKernel(), TiledKernel()]  # fastest first


def choose_kernel(q: Tensor, v: Tensor, scoring: Scoring, name: str = "auto") -> Kernel[Any]:
    able = [kernel for kernel in KERNELS if kernel.supports(q, v, scoring)]
    for kernel in able:
        if name in ("auto", kernel.name):
            return kernel
    raise UnsupportedError(
        f"No kernel named {name!r} runs {q.dtype} on {q.device} with head dim {q.shape[-1]} and {scoring}. "
        f'Set kernel to "auto" or to one of: {", ".join(kernel.name for kernel in able)}.'
    )
