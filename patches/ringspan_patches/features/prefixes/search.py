"""Finding the documents of a batch that begin with the same tokens at the same positions."""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ringspan.schedule.forest import Forest
from ringspan.schedule.ranges import Ranges
from ringspan_patches.model.batch import Batch

_LEAST_SAVING = 0.1  # of the tokens. Below it, the further tiles and transfers would eat the gain.
_SAMPLE = 32  # tokens
_MIXER = 6364136223846793005  # any large odd number


def may_save_enough(batch: Batch, ids: Tensor) -> bool:
    """A look at a few tokens of each document, so that a batch with little to share costs no pass over its tokens.

    An *opening* is as long as it can be without all openings together being enough to save. So some documents must
    agree up to the end of theirs, and only that end is sampled. A chat template's short header comes before it.
    """
    lengths = torch.tensor(batch.doc_lengths, device="cpu")
    enough = _LEAST_SAVING * int(lengths.sum())
    openings = lengths.clamp(max=math.ceil(enough / len(lengths)) - 1)
    sizes = openings.clamp(max=_SAMPLE)
    samples = Ranges(lengths.cumsum(0) - lengths + openings - sizes, sizes)
    tokens = ids.flatten()[batch.stretches.picked(samples).expanded()]
    offsets = Ranges(torch.zeros_like(sizes), sizes).expanded()
    scrambled = ((tokens * _SAMPLE + offsets + 1) * _MIXER) ** 3  # it wraps round
    hashes = torch.zeros_like(sizes).index_add_(0, torch.repeat_interleave(sizes), scrambled)
    _, kind, counts = hashes.unique(return_inverse=True, return_counts=True)
    return int(torch.where(counts[kind] > 1, lengths, openings).sum()) >= enough


def find_forest(batch: Batch, inputs: Iterable[Tensor]) -> Forest | None:
    """`inputs` are [rows, length, ...]: all that the layers are told of a token, besides its position."""
    positions = batch.positions.movedim((-2, -1), (0, 1))
    columns = [x.cpu().flatten(0, 1)[batch.stretches.on(torch.device("cpu"))] for x in (*inputs, positions)]
    lengths = torch.tensor(batch.doc_lengths, device="cpu")
    if batch.padded_inside:  # a window counts that padding too
        columns.append(batch.slots - batch.slots[lengths.cumsum(0) - lengths].repeat_interleave(lengths))
    # Each token is one record of bytes, and a document the string of its records.
    records = torch.cat([x.reshape(len(x), -1).contiguous().view(torch.uint8) for x in columns], dim=1)
    documents = [document.numpy().tobytes() for document in records.split(batch.doc_lengths)]

    ranked = sorted(range(len(documents)), key=documents.__getitem__)
    common = [_common_bytes(documents[a], documents[b]) // records.shape[1] for a, b in pairwise(ranked)]
    forest = Forest.grow(batch.doc_lengths, ranked, common)
    return forest if sum(forest.sizes) <= (1 - _LEAST_SAVING) * len(records) else None


def _common_bytes(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    differ = np.frombuffer(a, np.uint8, length) != np.frombuffer(b, np.uint8, length)
    return int(differ.argmax()) if differ.any() else length
