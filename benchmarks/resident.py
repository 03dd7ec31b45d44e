"""A process's resident memory, with freed tensors given back to the system at once. It needs Linux and glibc."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist


def return_freed_tensors() -> None:
    """Call it before any large tensor is made. One that lands in a gap of the heap stays resident after it is freed."""
    ctypes.CDLL("libc.so.6").mallopt(-3, 16384)  # M_MMAP_THRESHOLD


def resident_bytes(field: str = "VmRSS") -> int:
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(work: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return resident_bytes("VmHWM")


def fullest_ranks_peak(work: Callable[[], object]) -> int:
    """Over what that rank held before."""
    before = resident_bytes()
    peak = torch.tensor(peak_bytes(work) - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
