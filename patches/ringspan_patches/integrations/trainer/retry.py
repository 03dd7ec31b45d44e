"""`auto_find_batch_size`: leaving FSDP2 ready for another attempt after a step has run out of memory.

Trainer reshards the model before it tries again, but FSDP2 ignores that for a unit whose forward is
unfinished and which keeps its weights until the backward. On the ring, the head's unit is often in
that state, because the head runs apart from the last norm, and in tiles. Its weights would stay
whole, and accelerate could not match them with the optimizer's.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ringspan.errors import UnsupportedError


@contextmanager
def ready_to_retry(trainer: Any) -> Iterator[None]:
    from accelerate.utils.memory import should_reduce_batch_size

    try:
        yield
    except Exception as error:
        if should_reduce_batch_size(error):
            _abandon_the_step(trainer.model, error)
        raise


def _abandon_the_step(model: Any, error: Exception) -> None:
    from torch.distributed.fsdp import FSDPModule

    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not units:
        return
    root = units[0]
    root.zero_grad()  # now, while the weights that hold unreduced gradients are still in the model
    if torch.__version__ >= "2.13":
        root.reset_iter_state()
    elif any(frame.name == "backward" for frame in traceback.extract_tb(error.__traceback__)):
        raise UnsupportedError(
            "The batch was too large in the backward, and before torch 2.13 FSDP2 would give wrong gradients after "
            "that. Upgrade torch, or start with a smaller batch."
        ) from error
    else:  # the head is then in the root's own unit
        root.set_reshard_after_forward(True, recurse=False)
        root.reshard()
        root.set_reshard_after_forward(False, recurse=False)
    for unit in units:  # older Trainers do not do this themselves
        unit.reshard()
