"""Corpora whose tokens all differ, and ways to read a stream of them on any number of replicas in one process."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from ringspan.training import Documents, PackedStream

SOURCE_STEP = 10**7  # the IDs of source n count up from n times this


@dataclass
class Replica:
    """As much of a mesh as a stream reads."""

    rank: int = 0
    dp: int = 1
    device_type: str = "cpu"

    def get_local_rank(self, axis):
        return self.rank

    def __getitem__(self, axis):
        return self

    def size(self):
        return self.dp


def lognormal(count, median, sigma, seed=0):
    draws = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return (median * (sigma * draws).exp()).long().clamp(min=1)


def corpus(folder, lengths, source=0, is_target=None):
    lengths = torch.as_tensor(lengths)
    documents = (source * SOURCE_STEP + torch.arange(int(lengths.sum()))).split(lengths.tolist())
    masks = is_target and (is_target(ids).tolist() for ids in documents)
    return Documents.write(folder, (ids.tolist() for ids in documents), masks=masks)


def only_lengths(lengths):
    """Documents with no files, which can be packed but not read."""
    return Documents(Path("unwritten"), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]))


def read_steps(documents, count, rows, length, dp=1, state=None, **options):
    """For each step, every replica's batch; and the state after them."""
    streams = [PackedStream(documents, Replica(rank, dp), rows, length, **options) for rank in range(dp)]
    for stream in streams if state else ():
        stream.load_state_dict(state)
    steps = list(islice(zip(*streams, strict=False), count))
    assert all(stream.state_dict() == streams[0].state_dict() for stream in streams)
    return steps, streams[0].state_dict()


def pieces_of(batch, name="input_ids"):
    """The documents, or parts of them, without the padding."""
    real = ~batch["is_padding"] if "is_padding" in batch else batch["position_ids"] >= 0
    starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0]
    return batch[name][real].tensor_split(starts) if real.any() else ()


def tokens_of(steps):
    return torch.cat([piece for step in steps for batch in step for piece in pieces_of(batch)])


def row_sets(steps):
    return [sorted(row for batch in step for row in batch["input_ids"].tolist()) for step in steps]
