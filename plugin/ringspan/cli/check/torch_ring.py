"""torch's own ring, `context_parallel`, as the peer that ringspan's times stand beside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel

from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Result

Measure = Callable[[str, str, CheckJob], Iterator[Result]]  # from a key of `_KERNELS`, and a check's arguments

# Which is faster depends on the card, so torch gets both.
_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


@contextmanager
def torch_ring(mesh: DeviceMesh, kernel: str, rows: list[Tensor]) -> Iterator[None]:
    """Run SDPA as torch's ring in the block. `rows`, each [1, tokens], are sharded in place."""
    from torch.distributed.tensor.experimental import context_parallel  # if it moves, only the peer is lost

    shard = context_parallel(mesh, buffers=rows, buffer_seq_dims=[1] * len(rows), no_restore_buffers=set(rows))
    with sdpa_kernel(_KERNELS[kernel]), shard:
        yield


def peer_checks(name: str, measure: Measure) -> list[Check]:
    return [Check(f"{name}, {key} kernel", partial(_on_gpus, measure, key), is_peer=True) for key in _KERNELS]


def _on_gpus(measure: Measure, kernel: str, name: str, job: CheckJob) -> Iterator[Result]:
    if job.gpus:
        yield from measure(kernel, name, job)
    else:
        yield Result(name, "skipped", "torch's ring has no kernel for the CPU")
