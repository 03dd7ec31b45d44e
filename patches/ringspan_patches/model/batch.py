"""Reading a whole batch: its real tokens, their positions, and where its documents start."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm.host_copies import HostCopies
from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import Ranges
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.documents import PlainModel, document_starts, slots_after

# What a model does when it is given no positions: (token IDs or embeddings, bool mask) to positions.
PositionRule = Callable[[Tensor, Tensor], Tensor]

READY_MADE_MASK = (
    "A 4-D attention_mask or a BlockMask works in a forward with cp alone, but not with tensor or pipeline "
    "parallelism, or in generation. Pass a [batch, length] padding mask."
)


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows are read as one stream of `rows` x `length` slots. All tensors are on the host.

    row 0    a a a b b b      stretches     slots 0 to 5, and 8 to 11
    row 1    . . c c c c      doc_lengths   3, 3, 4
    """

    rows: int
    length: int
    stretches: Ranges  # of the slots that are not padding; none goes past the end of a row
    doc_lengths: list[int]
    positions: Tensor  # [rows, length], or [axes, rows, length] beside images
    packed: bool
    real: Tensor  # [rows, length], false at padding
    spans: list[int]  # as in transformers, a recurrence restarts at rows and cu_seq_lens, not at position resets
    # [rows, length]. Where padding is computed, it counts as real above, and is false only here: no query sees it.
    is_key: Tensor | None = None

    @cached_property
    def slots(self) -> Tensor:
        """[tokens]: each one's slot. Only uncommon masks need them all."""
        return self.stretches.expanded()

    @property
    def padded(self) -> bool:
        return len(self.stretches) < self.rows * self.length

    @property
    def packed_by_positions_alone(self) -> bool:
        return len(self.doc_lengths) > len(self.spans)

    @property
    def padded_in_front(self) -> bool:
        return bool((self.real.any(1) & ~self.real[:, 0]).any())

    @cached_property
    def padded_inside(self) -> bool:
        return bool(((self.stretches.starts // self.length).diff() == 0).any())


def tokens_of(inputs: Mapping[str, Any]) -> Tensor:
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    tokens = embeddings if ids is None else ids
    if not isinstance(tokens, Tensor) or tokens.ndim != (3 if ids is None else 2) or not tokens.numel():
        found = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise ValueError(f"Pass input_ids as [batch, length] or inputs_embeds as [batch, length, width], not {found}.")
    return tokens


def is_ready_made(mask: Any) -> bool:
    """Whether an `attention_mask` says what each query sees: a 4-D tensor, a `BlockMask`, or a dict of those."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return any(len(getattr(each, "shape", ())) > 2 for each in masks)


def read_by_the_host(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that describe the batch, with at most a few numbers for each token: IDs, masks, labels, grids."""

    def is_one(name: str, x: Tensor) -> bool:
        if name in ("position_ids", "num_items_in_batch"):  # the first has several axes beside images
            return True
        return x.ndim in (1, 2) and (name == "attention_mask" or not x.is_floating_point())

    plain = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and not isinstance(x, ShardedTensor)}
    return {name: x for name, x in plain.items() if is_one(name, x)}


@torch.compiler.disable
def on_host(inputs: Mapping[str, Any], copies: HostCopies) -> dict[str, Any]:
    wanted = read_by_the_host(inputs)
    return {**inputs, **dict(zip(wanted, copies.of(*wanted.values()), strict=True))}


def with_padding_mask(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the `is_padding` of packed rows into an attention mask, which also keeps padding out of a router's loss.

    The rows cannot bring that mask themselves: in a plain model, it would let their documents see each other.
    """
    inputs = dict(inputs)
    if (is_padding := inputs.pop("is_padding", None)) is None:
        return inputs
    if inputs.get("attention_mask") is not None:
        raise ValueError("is_padding takes the place of attention_mask. Pass only one of them.")
    real = is_padding == 0
    real[..., :1, 0] |= ~real.any()  # rows of nothing but padding still take part in the step, with one token
    return inputs | {"attention_mask": real.long()}


def check_ids(name: str, ids: Tensor, vocabulary: int) -> None:
    """Only the rank that holds a bad ID would fail on it, and leave the others waiting."""
    if ids.is_meta or not ids.numel():
        return
    lowest, highest = torch.stack(ids.aminmax()).tolist()
    if lowest < 0 or highest >= vocabulary:
        outside = int(ids[(ids < 0) | (ids >= vocabulary)][0])
        raise ValueError(f"{name} holds {outside}, outside the vocabulary of {vocabulary}. Check the tokenizer.")


def read_batch(
    inputs: Mapping[str, Any], default_positions: PositionRule, plain: PlainModel, skip_padding: bool = True
) -> Batch:
    """Stated boundaries go before those that the positions imply."""
    tokens, padding = tokens_of(inputs), inputs.get("attention_mask")
    rows, length = tokens.shape[:2]
    everywhere = torch.ones((), dtype=torch.bool, device="cpu").expand(rows, length)
    real = everywhere if padding is None else _real(padding, rows, length)
    starts = torch.arange(rows, device="cpu") * length  # the slots where a document begins
    skips = skip_padding and padding is not None
    stretches = _stretches(real) if skips else Ranges(starts, torch.full_like(starts, length))
    boundaries = inputs.get("cu_seq_lens_q")
    if boundaries is not None:
        starts = torch.cat([starts, _checked_boundaries(inputs, rows * length)]).unique()
    elif inputs.get("seq_idx") is not None:
        starts = torch.cat([starts, slots_after(inputs["seq_idx"].cpu().diff().expand(rows, -1) != 0)]).unique()
    spans = _lengths(starts, stretches)

    if inputs.get("position_ids") is None:
        positions = default_positions(tokens, real)
        if len(starts) > rows:
            sizes = starts.diff(append=starts.new_tensor([rows * length]))
            positions = positions - (starts % length).repeat_interleave(sizes).view(rows, length)
    else:
        positions = _checked_positions(inputs["position_ids"], rows, length)
        if boundaries is None:
            starts = torch.cat([starts, document_starts(positions, None if padding is None else real, plain)]).unique()

    computed, is_key = (real, None) if skips or real is everywhere or real.all() else (everywhere, real)
    lengths = _lengths(starts, stretches)
    return Batch(rows, length, stretches, lengths, positions, len(starts) > rows, computed, spans, is_key)


def _stretches(real: Tensor) -> Ranges:
    row, column = pad(real, (1, 1)).diff().nonzero().T  # where a stretch begins, where it ends, and so on
    edges = row * real.shape[1] + column
    return Ranges(edges[::2].contiguous(), edges[1::2] - edges[::2])


def _lengths(starts: Tensor, stretches: Ranges) -> list[int]:
    """The real tokens from each start to the next. Documents that are all padding are left out."""
    stretch = (torch.searchsorted(stretches.starts, starts, right=True) - 1).clamp_(min=0)
    inside = (starts - stretches.starts[stretch]).clamp_(min=0).minimum(stretches.sizes[stretch])
    tokens_before = (stretches.sizes.cumsum(0) - stretches.sizes)[stretch] + inside
    lengths = tokens_before.diff(append=starts.new_tensor([len(stretches)]))
    return lengths[lengths > 0].tolist()


def _real(padding: Any, rows: int, length: int) -> Tensor:
    if not isinstance(padding, Tensor) or padding.ndim != 2:
        raise UnsupportedError(READY_MADE_MASK)
    if padding.shape != (rows, length):
        raise ValueError(f"attention_mask is {list(padding.shape)}, but the tokens are {[rows, length]}.")
    if padding.is_signed() and (padding < 0).any():
        raise ValueError(
            "attention_mask has negative values. It must be 1 at real tokens and 0 at padding, not additive."
        )
    if not (real := padding.cpu().bool()).any():
        raise ValueError("attention_mask hides every token of the batch. It must be 1 at real tokens.")
    return real


def _checked_positions(positions: Tensor, rows: int, length: int) -> Tensor:
    if positions.ndim not in (2, 3) or positions.shape[-1] != length or positions.shape[-2] not in (1, rows):
        raise ValueError(f"position_ids is {list(positions.shape)}, but the tokens are {[rows, length]}.")
    return positions.cpu().expand(*positions.shape[:-2], rows, length)


def _checked_boundaries(inputs: Mapping[str, Any], slots: int) -> Tensor:
    edges = torch.as_tensor(inputs["cu_seq_lens_q"]).cpu().long().flatten()
    key_edges = inputs.get("cu_seq_lens_k")
    if key_edges is not None and torch.as_tensor(key_edges).flatten().tolist() != edges.tolist():
        raise UnsupportedError(
            "cu_seq_lens_q and cu_seq_lens_k differ, but the ring is self-attention. Make them equal."
        )
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != slots or (edges.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {slots} tokens, but is {edges}.")
    return edges[edges < slots]
