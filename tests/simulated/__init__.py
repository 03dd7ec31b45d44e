"""A simulated CUDA device for torch's CPU build, so that the GPU branches of ringspan and its libraries run anywhere.

Its tensors are plain `cuda:N` tensors with real values in host memory. Every operator runs its CPU kernel at once, and
gloo carries NCCL's messages. Beside that, the device

- raises where CUDA would, as for tensors on two devices;
- follows streams, events and the allocator, and reports the races that a GPU could lose;
- logs every launch, and every wait of the host with its file and line.

    from tests import simulated
    simulated.start()                   # before torch is imported
    ...
    with simulated.watch() as log:
        model(**batch).loss.backward()
    print(len(log.launches), log.waits, simulated.take_races())

`python -m tests.simulated COMMAND` gives the device to every Python process of a command.

    native/         the C++ backend; read order.h, memory.h and streams.h first, and rules.h for what counts as a wait
    library.py      builds and loads it
    log.py          what it reports
    torch_cuda.py   `torch.cuda` on top of it
    nccl.py         gloo under NCCL's name
    kernels.py      kernels that only a GPU has, with their bodies in Python

It cannot show time, Triton, NCCL itself, or a host that writes to pinned memory during a copy. It uses private C++
interfaces of torch 2.13. A result on it is never a result on a GPU.
"""

import os
import sys
from importlib import import_module

from tests.simulated import library
from tests.simulated.library import Unavailable, build
from tests.simulated.log import Log, Wait, listener, take_races, watch

__all__ = ["Log", "Unavailable", "Wait", "build", "is_running", "start", "take_races", "watch"]

DEVICES = 4


def start():
    """Give this process, and those that it forks, the device."""
    if is_running():
        return
    if "torch" in sys.modules:
        raise RuntimeError("torch looks for its devices once. Start the simulated device before importing torch.")
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers would download them
    library.load()
    import_module("torch")
    library.native.start(DEVICES, listener)
    for part in "torch_cuda", "nccl", "kernels":
        import_module(f"{__name__}.{part}").install()


def is_running():
    return library.native is not None
