"""Where position IDs start a new document: where the plain model would, and wherever they restart."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers import modeling_flash_attention_utils as flash
from transformers.utils.generic import merge_with_config_defaults


@dataclass(frozen=True)
class PlainModel:
    """What decides, in one process, whether position IDs keep documents apart."""

    uses_flash_attention: bool
    keeps_cache: bool
    reads_positions: bool  # its masks take notice of them at all


def keeps_cache(decoder: Any, use_cache: bool | None) -> bool:
    """Whether the plain decoder would make a K/V cache in this call, given its config and its checkpointing."""
    return bool(_resolve_use_cache(decoder, use_cache=use_cache))


@merge_with_config_defaults
def _resolve_use_cache(self: Any, use_cache: bool | None = None, **_: Any) -> bool | None:
    return use_cache


def slots_after(between: Tensor) -> Tensor:
    """From marks between neighbouring tokens, [rows, length - 1], to the slots that follow them."""
    row, column = between.nonzero().T
    return row * (between.shape[1] + 1) + column + 1


def document_starts(positions: Tensor, real: Tensor | None, plain: PlainModel) -> Tensor:
    """The slots, in no order, where the positions start a document. `real` is the attention mask, if there is one."""
    nowhere = torch.zeros(0, dtype=torch.long, device="cpu")
    if positions.ndim == 3:  # an image's axes repeat and jump; only a fourth axis counts the text
        if len(positions) != 4:
            return nowhere
        positions = positions[0]
    if real is not None and not (plain.uses_flash_attention and real.all()):  # flash attention drops such a mask
        if ((positions.diff() < 0) & real[:, 1:] & real[:, :-1]).any():
            warnings.warn(
                "position_ids restart inside a sequence, but there is an attention_mask too. As in transformers, the "
                "documents then see each other. Leave the mask out, or pass cu_seq_lens_q, to keep them apart.",
                stacklevel=1,
            )
        return nowhere
    jumps = slots_after(positions.diff() != 1)  # the one pass over the tokens that a common batch needs
    starts = [_restarts(positions, jumps)]
    if plain.uses_flash_attention:
        if flash._is_packed_sequence(positions, len(positions)):
            (edges, _), _ = flash.prepare_fa_kwargs_from_position_ids(positions)
            starts.append(edges[:-1].long())
    elif plain.reads_positions and not plain.keeps_cache and len(starts[0]) < len(jumps):
        documents = masking_utils.find_packed_sequence_indices(positions)
        if documents is not None:
            starts.append(slots_after(documents.diff() != 0))
    return torch.cat(starts)


def _restarts(positions: Tensor, jumps: Tensor) -> Tensor:
    """Those of the `jumps`, slots whose position is not the last one plus 1, at which the count begins anew.

    5 6 7 | 0 1 2        it goes back to the row's lowest position,
    3 4 5 | 4 5 6        or to one that its document has used already
    0 1 2 | 0 | 0 1      the lowest position comes twice, so the first of the two is a whole document
    0 0 1 1 2 2          but not in a row where positions repeat anyway
    0 1 4 5 2 3          and positions that only come in another order restart nothing
    """
    rows, length = positions.shape
    row, column = jumps // length, jumps % length

    def in_its_row(marks: Tensor) -> Tensor:
        return row[marks].bincount(minlength=rows)[row]

    position, last = positions[row, column], positions[row, column - 1]
    back, repeats, is_lowest = position < last, position == last, position == positions.amin(1)[row]
    ever_counts_up = in_its_row(torch.ones_like(back)) < length - 1
    only_the_lowest_repeats = (in_its_row(repeats & ~is_lowest) == 0) & ever_counts_up
    restarts = (back & is_lowest) | (repeats & only_the_lowest_repeats)
    elsewhere = back & ~is_lowest
    if not elsewhere.any():
        return jumps[restarts]
    shuffled = (in_its_row(elsewhere) > 0) & (positions.sort().values.diff() != 0).all(1)[row]
    return jumps[(restarts | (elsewhere & _used_before(positions, jumps[restarts])[row, column])) & ~shuffled]


def _used_before(positions: Tensor, restarts: Tensor) -> Tensor:
    """[rows, length]: whether an earlier token since the last of `restarts` has the same position."""
    ordered, order = positions.sort(stable=True)
    documents = restarts.bincount(minlength=positions.numel()).view(positions.shape).cumsum(1).gather(1, order)
    like_the_last = pad((ordered.diff() == 0) & (documents.diff() == 0), (1, 0))
    return torch.zeros_like(like_the_last).scatter(1, order, like_the_last)
