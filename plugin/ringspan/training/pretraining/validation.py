"""The validation loss, in all and by a token's position in its document."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan.comm.mesh import device_of
from ringspan.nn.loss import IGNORED
from ringspan.training.preemption import Preemption
from ringspan.training.tokens.stream import PackedStream
from ringspan_patches.parallel.pipeline.step import Pipeline

# Where each bucket of positions begins. They are the same for all lengths, so a curve goes on from stage to stage.
_STARTS = [0, *(2**power for power in range(5, 32))]


@dataclass(frozen=True)
class Losses:
    mean: Tensor
    by_position: dict[str, float]  # by a bucket's first and last position, as "32-63"


def validation_losses(
    pipe: Pipeline, stream: PackedStream, mesh: DeviceMesh, preemption: Preemption | None
) -> Losses | None:
    """The cross-entropy alone, with every target of the stream's data counted once. Every rank gets the same.

    That is None if a signal comes before the last batch.
    """
    starts = torch.tensor(_STARTS, device=device_of(mesh))
    sums, counts = totals = torch.zeros(2, len(starts), dtype=torch.float64, device=starts.device)
    pipe.eval()
    for batch in stream.once():
        if preemption and preemption.requested():
            pipe.train()
            return None
        is_target = batch["labels"][:, 1:] != IGNORED  # [rows, length - 1], like the log-probabilities
        losses = -pipe.token_logprobs(batch)[is_target].double()
        buckets = torch.bucketize(batch["position_ids"][:, 1:][is_target], starts, right=True) - 1
        sums.index_add_(0, buckets, losses)
        counts.index_add_(0, buckets, torch.ones_like(losses))
    pipe.train()
    dist.all_reduce(totals, group=mesh.get_group("dp"))
    if not counts.any():
        raise ValueError("The validation data has no target. Raise validation_tokens, or set validation_data.")
    filled = counts.nonzero()[:, 0].tolist()
    by_position = {f"{_STARTS[at]}-{_STARTS[at + 1] - 1}": float(sums[at] / counts[at]) for at in filled}
    return Losses(sums.sum() / counts.sum(), by_position)
