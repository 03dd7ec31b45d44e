"""Ray Train. It splits a dataset among all workers, so a ring's shard is the splits of its ranks, read in turns.

rank 0 reads   a0  a1  a2
rank 1 reads   b0  b1  b2          both get   a0  b0  a1  b1  a2  b2
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function, Patch


def read_in_turns(plain: Function, *args: Any, **kwargs: Any) -> Iterable[Any]:
    own = plain(*args, **kwargs)

    def one_epoch() -> Iterator[Any]:
        return ring.in_turns(iter(own)) if (ring := current_ring()) else iter(own)

    return type(own)(one_epoch)  # `prepare_trainer` knows Ray's data by that class


PATCHES = [
    Patch(
        f"ray.data._internal.iterator.stream_split_iterator:StreamSplitDataIterator.{name}",
        read_in_turns,
        "The ranks of a ring need the same batches.",
    )
    for name in ("iter_torch_batches", "iter_batches", "iter_rows")
]
