"""The kernels, and the choice among them. `base` has the interface, and docs/kernels.md says how to add one."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.kernels.base import Kernel, Scoring
from ringspan.kernels.cpu import CpuKernel
from ringspan.kernels.cudnn import CudnnKernel
from ringspan.kernels.efficient import EfficientKernel
from ringspan.kernels.flash import FlashKernel
from ringspan.kernels.flash3 import FLASH_3
from ringspan.kernels.flash_mla import FLASH_MLA
from ringspan.kernels.flash_packages import FLASH_2, FLASH_4
from ringspan.kernels.listed import LISTED
from ringspan.kernels.self_check import agrees_with_gathered, agrees_with_tiled
from ringspan.kernels.sparse import GatheredKernel
from ringspan.kernels.tiled import TiledKernel
from ringspan.schedule.tiles import Tiles

# Fastest first.
KERNELS: list[Kernel[Any]] = [
    FLASH_3,
    FLASH_4,
    CudnnKernel(),
    FlashKernel(),
    FLASH_2,
    EfficientKernel(),
    CpuKernel(),
    TiledKernel(),
]
# For queries that have selected their keys.
SPARSE_KERNELS: list[Kernel[Any]] = [FLASH_MLA, LISTED, GatheredKernel()]


def choose_kernel(
    q: Tensor, v: Tensor, scoring: Scoring, name: str = "auto", tiles: Sequence[Tiles] = ()
) -> Kernel[Any]:
    """The fastest kernel, or the named one, that is right on q's device. `tiles` are all of a plan's."""
    other_kind = SPARSE_KERNELS if scoring.selected is None else KERNELS
    if any(kernel.name == name for kernel in other_kind):  # a model may have layers of both kinds
        name = "auto"
    if name == FLASH_3.name and generation(q.device) in FLASH_3.generations:
        FLASH_3.fetch_if_needed(q, v, scoring)
    able = able_kernels(q, v, scoring, tiles)
    for kernel in able:
        if name not in ("auto", kernel.name):
            continue
        # Only a GPU's kernels need it, because the tests run those against stand-ins.
        needs_self_check = kernel.generations is not None
        agrees = agrees_with_tiled if scoring.selected is None else agrees_with_gathered
        if needs_self_check and not agrees(kernel, q, v, scoring):
            continue
        if name == "auto" and isinstance(kernel, TiledKernel) and q.device.type not in ("cpu", "meta"):
            _warn_of_tiled(_describe(q, scoring))
        if name == "auto" and isinstance(kernel, GatheredKernel) and q.device.type not in ("cpu", "meta"):
            _warn_of_gathered(_describe(q, scoring))
        return kernel
    raise UnsupportedError(
        f"No kernel named {name!r} runs {_describe(q, scoring)} under this mask. Set kernel to "
        f'"auto" or to one of: {", ".join(kernel.name for kernel in able if kernel.name != name)}.'
    )


def able_kernels(q: Tensor, v: Tensor, scoring: Scoring, tiles: Sequence[Tiles]) -> list[Kernel[Any]]:
    """Those that claim to run this call, fastest first. They have not been checked yet."""
    return [
        kernel
        for kernel in (KERNELS if scoring.selected is None else SPARSE_KERNELS)
        if (kernel.generations is None or generation(q.device) in kernel.generations)
        and kernel.supports(q, v, scoring)
        and kernel.covers(tiles)
    ]


@cache
def generation(device: torch.device) -> int:
    """A GPU's major compute capability, or 0. Meta tensors and AMD GPUs get the kernels of an A100."""
    if device.type == "meta" or (device.type == "cuda" and torch.version.hip):
        return 8
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _describe(q: Tensor, scoring: Scoring) -> str:
    softcap = " and a softcap" if scoring.softcap else ""
    dropout = " and dropout" if scoring.dropout else ""
    return f"{q.dtype} on {q.device} with head dim {q.shape[-1]}{softcap}{dropout}"


@cache
def _warn_of_tiled(call: str) -> None:
    warnings.warn(
        f"No fused attention kernel runs {call}, so ringspan uses its tiled one, which is exact but much slower. "
        "A softcap needs bf16 or fp16 and a flash-attn package, and no fused kernel takes dropout or float64. "
        f"{remedies.option('kernel', 'tiled')} silences this warning.",
        PerformanceWarning,
        stacklevel=1,
    )


@cache
def _warn_of_gathered(call: str) -> None:
    warnings.warn(
        f"No fused sparse kernel runs {call}, so ringspan uses its gathered one, which is exact but much slower. "
        "The fused ones need Triton and bf16 or fp16, and take neither dropout nor deterministic algorithms. "
        f"{remedies.option('kernel', 'gathered')} silences this warning.",
        PerformanceWarning,
        stacklevel=1,
    )
