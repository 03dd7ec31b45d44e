"""On the Accelerator and its states, a ring is one process.

Its ranks hold the same batch and get the same loss, so whatever a script counts, gathers or scales by the formulas of
data parallelism is right. Only what belongs to a rank, such as a file of a checkpoint, runs inside `by_ranks()`.

    rank               0  1  2  3        cp = 2
    process_index      0  0  1  1        num_processes = 2, and parallelism_config.cp_size = 1
    is_main_process    x
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from ringspan.sharded import ShardedTensor, all_plain
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function
from ringspan_patches.integrations.ring import Ring

_by_ranks = ContextVar("ringspan_by_ranks", default=False)
_FIELDS = "num_processes", "process_index", "parallelism_config"


@contextmanager
def by_ranks() -> Iterator[None]:
    token = _by_ranks.set(True)
    try:
        yield
    finally:
        _by_ranks.reset(token)


def call_by_ranks(plain: Function, *args: Any, **kwargs: Any) -> Any:
    with by_ranks():
        return plain(*args, **kwargs)


@contextmanager
def leave_by_ranks(plain: Function, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """For a context manager that writes a rank's file when the user's block has ended."""
    with ExitStack() as leaving, plain(*args, **kwargs) as value:
        yield value
        leaving.enter_context(by_ranks())


# The states


def count_rings_as_processes(ring: Ring, parallelism: Any) -> None:
    without_cp = copy.deepcopy(parallelism)
    without_cp._set_size("cp", 1)
    for name, value in zip(_FIELDS, (ring.peers.size, ring.peers.rank, without_cp), strict=True):
        for state in _state_classes():
            setattr(state, name, _WithoutCp(name, value))


def count_ranks_again() -> None:
    for state in _state_classes():
        for name in vars(state).keys() & _FIELDS:
            delattr(state, name)


def _state_classes() -> list[type]:
    module: Any = sys.modules.get("accelerate.state")
    return [module.AcceleratorState, module.PartialState] if module else []


class _WithoutCp:
    """Stands before a field of a state, which keeps its true value."""

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def __get__(self, state: Any, owner: type) -> Any:
        if state is None or self._name not in vars(state):
            raise AttributeError(self._name)
        return self._value if _ring_as_one_process() else vars(state)[self._name]

    def __set__(self, state: Any, value: Any) -> None:
        vars(state)[self._name] = value


def _ring_as_one_process() -> Ring | None:
    return None if _by_ranks.get() else current_ring()


def _first_rank_of(process: int | None) -> int | None:
    """None if there is no such process."""
    ring = _ring_as_one_process()
    return dict(enumerate(ring.topology.peers()[0])).get(process) if ring and process is not None else process


def on_process(plain: Function, state: Any, function: Function | None = None, process_index: int | None = None) -> Any:
    if function is None:  # as a decorator's factory, which comes back here
        return plain(state, function, process_index)
    return call_by_ranks(plain, state, function, _first_rank_of(process_index))


# Collectives


def broadcast(plain: Function, *args: Any, **kwargs: Any) -> Any:
    process = args[1] if len(args) > 1 else kwargs.pop("from_process", 0)
    if (rank := _first_rank_of(process)) is None:
        raise ValueError(f"from_process={process} is not below num_processes, which counts each ring once.")
    return call_by_ranks(plain, *args[:1], from_process=rank, **kwargs)


def gather(plain: Function, tensor: Any) -> Any:
    from accelerate.utils import recursively_apply

    tensor = recursively_apply(all_plain, tensor) if current_ring() else tensor
    if (ring := _ring_as_one_process()) is None:
        return plain(tensor)

    def gather_one(x: torch.Tensor) -> torch.Tensor:
        mine = torch.atleast_1d(x.detach()).contiguous()
        return ring.peers.all_gather(mine).flatten(0, 1) if ring.peers.size > 1 else mine.clone()

    return recursively_apply(gather_one, tensor, error_on_other_type=True)


def pad_across_processes(
    plain: Function, accelerator: Any, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    from accelerate.utils import recursively_apply

    def pad_one(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, ShardedTensor) or not -x.ndim <= dim < x.ndim:
            return plain(accelerator, x, dim, pad_index, pad_first)
        # Another replica may hold a plain tensor here, so this stand-in has as many axes.
        outline = x.new_zeros([size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)])
        missing = plain(accelerator, outline, dim).shape[dim] - x.shape[dim]
        sides = (missing, 0) if pad_first else (0, missing)
        return pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + sides, value=pad_index) if missing else x

    if current_ring() is None:
        return plain(accelerator, tensor, dim, pad_index, pad_first)
    return recursively_apply(pad_one, tensor, error_on_other_type=True)


def gather_object(plain: Function, items: Any) -> list[Any]:
    if (ring := _ring_as_one_process()) is None:
        return plain(items)
    gathered: list[Any] = [None] * ring.peers.size
    dist.all_gather_object(gathered, items, ring.peers.group)
    return [item for part in gathered for item in part]


def reduce(plain: Function, tensor: Any, reduction: str = "mean", *args: Any, **kwargs: Any) -> Any:
    from accelerate.utils import recursively_apply

    if (ring := _ring_as_one_process()) and ring.transport.rank != 0 and reduction not in ("mean", "max"):
        tensor = recursively_apply(torch.zeros_like, tensor)
    return call_by_ranks(plain, tensor, reduction, *args, **kwargs)
