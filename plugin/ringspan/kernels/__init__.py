"""The kernels, and the choice among them. `base` has the interface, and CONTRIBUTING.md says how to add one."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points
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
from ringspan.kernels.flex import FlexKernel
from ringspan.kernels.listed import LISTED
from ringspan.kernels.self_check import agrees_with_gathered, agrees_with_tiled
from ringspan.kernels.sparse import GatheredKernel, SparseKernel
from ringspan.kernels.tiled import TiledKernel
from ringspan.schedule.tiles import Tiles

FLEX = FlexKernel()
# Fastest first.
KERNELS: list[Kernel[Any]] = [
    FLASH_3,
    FLASH_4,
    CudnnKernel(),
    FlashKernel(),
    FLASH_2,
    EfficientKernel(),
    CpuKernel(),
    FLEX,
    TiledKernel(),
]
# For queries that have selected their keys.
SPARSE_KERNELS: list[Kernel[Any]] = [FLASH_MLA, LISTED, GatheredKernel()]
_registered: list[Kernel[Any]] = []  # from other packages


def register(kernel: Kernel[Any]) -> None:
    """Add an attention kernel. A package can also name one in the entry point group "ringspan.kernels".

    The `kernel` option then takes its name, and "auto" prefers it to the built-in kernels wherever it supports the
    call. Before its first use on any device, it is compared numerically with a kernel in plain torch.

    Raises:
        TypeError: It is not an instance of `ringspan.kernels.base.Kernel`, or has no `name`.
        ValueError: Another kernel has its name.
    """
    if not isinstance(kernel, Kernel) or not isinstance(getattr(kernel, "name", None), str):
        raise TypeError(f"Expected an instance of ringspan.kernels.base.Kernel with a `name`, but got {kernel!r}.")
    if kernel in _registered:  # a package may both call this and have an entry point
        return
    if kernel.name in ("auto", *(each.name for each in (*_registered, *KERNELS, *SPARSE_KERNELS))):
        raise ValueError(f"The kernel name {kernel.name!r} is taken. Give {type(kernel).__name__} another `name`.")
    _registered.append(kernel)


def all_kernels() -> list[Kernel[Any]]:
    """The registered and the built-in kernels, dense and sparse, in order of preference."""
    _load_entry_points()
    return [*_registered, *KERNELS, *SPARSE_KERNELS]


@cache
def _load_entry_points() -> None:
    for entry in sorted(entry_points(group="ringspan.kernels"), key=lambda entry: entry.name):  # alike on all ranks
        source = f'"{entry.name} = {entry.value}" in the entry point group "ringspan.kernels"'
        try:
            try:
                kernel = entry.load()
            except (ImportError, OSError) as error:  # such as a build for another machine
                warnings.warn(f"ringspan skips {source}: {error!r}", PerformanceWarning, stacklevel=1)
            else:
                register(kernel)
        except Exception as error:
            error.add_note(f"The kernel comes from {source}.")
            raise


def choose_kernel(
    q: Tensor, v: Tensor, scoring: Scoring, name: str = "auto", tiles: Sequence[Tiles] = ()
) -> Kernel[Any]:
    """The preferred kernel, or the named one, that is right on q's device. `tiles` are all of a plan's."""
    if name != "auto" and any(each.name == name and not _is_of_the_kind(each, scoring) for each in all_kernels()):
        name = "auto"  # a model may have both dense and sparse layers
    if scoring.mods and any(each.name == name and not _takes_mods(each, q, v, scoring) for each in all_kernels()):
        name = "auto"  # the named kernel still gets the regular tiles
    if name == FLASH_3.name and generation(q.device) in FLASH_3.generations:
        FLASH_3.fetch_if_needed(q, v, scoring)
    able = able_kernels(q, v, scoring, tiles)
    for kernel in able:
        if name not in ("auto", kernel.name):
            continue
        # ringspan's tests cover its portable kernels, but run the GPU kernels only against stand-ins.
        needs_self_check = kernel.generations is not None or kernel in _registered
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
    """The kernels that claim to run this call, in order of preference. They have not been checked yet."""
    return [
        kernel
        for kernel in all_kernels()
        if _is_of_the_kind(kernel, scoring)
        and (kernel.generations is None or generation(q.device) in kernel.generations)
        and (kernel.reads_mods or scoring.mods is None)
        and kernel.supports(q, v, scoring)
        and kernel.covers(tiles)
    ]


def _takes_mods(kernel: Kernel[Any], q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    return kernel.reads_mods and kernel.supports(q, v, scoring)


def _is_of_the_kind(kernel: Kernel[Any], scoring: Scoring) -> bool:
    """Whether the kernel and the call are both sparse or both dense."""
    return isinstance(kernel, SparseKernel) == (scoring.selected is not None)


@cache
def generation(device: torch.device) -> int:
    """A GPU's major compute capability, or 0. Meta tensors and AMD GPUs get the kernels of an A100."""
    if device.type == "meta" or (device.type == "cuda" and torch.version.hip):
        return 8
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _describe(q: Tensor, scoring: Scoring) -> str:
    softcap = " and a softcap" if scoring.softcap else ""
    dropout = " and dropout" if scoring.dropout else ""
    mods = " and an irregular mask or a score_mod" if scoring.mods else ""
    return f"{q.dtype} on {q.device} with head dim {q.shape[-1]}{softcap}{dropout}{mods}"


@cache
def _warn_of_tiled(call: str) -> None:
    warnings.warn(
        f"No fused attention kernel runs {call}, so ringspan uses its tiled one, which is exact but much slower. "
        "Dropout, irregular masks and score_mods need Triton and a head dim from 16 to 256. So does a softcap, "
        "without a flash-attn package. No fused kernel takes float64. "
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
