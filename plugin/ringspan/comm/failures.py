"""Work that may fail on some ranks only, such as writing files, must stop all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from ringspan.comm.timeouts import explaining_silence, patient_group

Value = TypeVar("Value")


def gather_objects(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Every rank's value. Without torch.distributed, this process is the only rank.

    Without a `group`, all ranks take part, and they wait as long as work on files may take.
    """
    if not dist.is_initialized():
        return [value]
    group = patient_group() if group is None else group
    values: list[Any] = [None] * dist.get_world_size(group)
    with explaining_silence("another rank", "to compare results"):
        dist.all_gather_object(values, value, group)
    return values


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextmanager
def fail_on_all_ranks(
    kind: type[Exception] | None, prefix: str = "", group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Wait for all ranks at the end of the block. If it raised on any, raise `kind` on every one.

    The message is `prefix` and then that of the lowest rank that failed. Without a `kind`, all raise
    the type that this failure had. A rank that fails skips the rest of the block, so a collective
    inside it must come before anything that can fail on some ranks only.
    """
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    # The type and the text travel, because not every exception survives pickling.
    my_report = None if failure is None else (kind or type(failure), str(failure) or repr(failure))
    for report in gather_objects(my_report, group):
        if report:
            error_type, text = report
            raise error_type(prefix + text) from failure
