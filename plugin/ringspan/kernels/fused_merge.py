"""The merge as one Triton kernel, which reads each share once and writes the result once. Import it on a GPU only."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringspan.kernels.base import Share

_VALUES_PER_PROGRAM = 4096
# Triton compiles anew for an integer in a tuple that is 1, a multiple of 16, or neither. Those that change
# from batch to batch are passed times 16, so that one kernel serves them all.
_SCALE = tl.constexpr(16)


def merge_consecutive(
    total: Tensor | None, shares: Sequence[Share], result: Tensor, lse: Tensor | None, tokens: slice
) -> None:
    """`merge.merge` on some `tokens`, for a total in fp32 and shares whose tokens are slices."""
    spans = [(share.tokens.start, share.tokens.stop) for share in shares if isinstance(share.tokens, slice)]
    _launch(total, shares, spans, result, lse, tokens, None)


def merge_scattered(total: Tensor, share: Share, lse: Tensor) -> None:
    """In place, for one output whose tokens are an index with no repeats."""
    assert isinstance(share.tokens, Tensor)
    count = len(share.tokens)
    _launch(total, [share], [(0, count)], total, lse, slice(0, count), share.tokens)


def _launch(
    total: Tensor | None,
    shares: Sequence[Share],
    spans: list[tuple[int, int]],
    result: Tensor,
    lse: Tensor | None,
    tokens: slice,
    places: Tensor | None,
) -> None:
    def with_strides(x: Tensor | None, scale: int = 1) -> tuple[Tensor, tuple[int, ...]] | None:
        return None if x is None else (x, tuple(scale * stride for stride in x.stride()))

    batch, _, heads, dim = result.shape
    width, count, scale = triton.next_power_of_2(dim), tokens.stop - tokens.start, _SCALE.value
    lines = max(1, _VALUES_PER_PROGRAM // width)
    if not count:
        return
    with torch.cuda.device_of(result):
        merge_kernel[(triton.cdiv(batch * count * heads, lines),)](
            with_strides(total),
            with_strides(result),
            with_strides(lse, scale),
            tuple(with_strides(share.values) for share in shares),
            tuple(with_strides(share.lse, scale) for share in shares if share.lse is not None),
            tuple((scale * start, scale * stop) for start, stop in spans),
            places,
            batch,
            tokens.start,
            count,
            len(shares),
            heads,
            dim,
            lines,
            width,
        )


@triton.jit
def _lines(tensor: tl.tuple, b: tl.tensor, token: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers [lines, width] into a tensor [batch, tokens, heads, dim] that comes with its strides."""
    strides = tensor[1]
    return tensor[0] + (b * strides[0] + token * strides[1] + head * strides[2])[:, None] + column * strides[3]


@triton.jit
def _numbers(tensor: tl.tuple, b: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers [lines] into an lse [batch, tokens, heads] that comes with its scaled strides."""
    strides = tensor[1]
    return tensor[0] + (b * strides[0] + token * strides[1] + head * strides[2]) // _SCALE


@triton.jit(do_not_specialize=["batch", "first", "count"])
def merge_kernel(
    total: tl.tuple,
    result: tl.tuple,
    lse: tl.tuple,
    values: tl.tuple,
    lses: tl.tuple,
    spans: tl.tuple,
    places: tl.tensor,
    batch: tl.int32,
    first: tl.int32,
    count: tl.int32,
    SHARES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # A line is one head of one token. Offsets are int64, because a long sequence has over 2^31 values.
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    b, token, head = line // HEADS // count, first + line // HEADS % count, line % HEADS
    place = token if places is None else tl.load(places + token)  # the token's place in the total
    column, live = tl.arange(0, WIDTH)[None, :], b < batch
    inside = live[:, None] & (column < DIM)

    merged = tl.full((LINES, WIDTH), 0, tl.float32)
    if total is not None:
        merged += tl.load(_lines(total, b, place, head, column), inside, other=0)
    if lse is not None:
        so_far = tl.load(_numbers(lse, b, place, head), live, other=0)
    for number in tl.static_range(SHARES):
        start, stop = spans[number][0] // _SCALE, spans[number][1] // _SCALE
        has_it = live & (token >= start) & (token < stop)
        share = tl.load(_lines(values[number], b, token - start, head, column), inside & has_it[:, None], other=0)
        if lse is None:
            merged += share.to(tl.float32)
        else:
            arriving = tl.load(_numbers(lses[number], b, token - start, head), has_it, other=0)
            # The two sides' parts of the softmax, scaled by the larger so that neither overflows.
            top = tl.maximum(so_far, arriving)
            old, new = tl.exp(so_far - top), tl.exp(arriving - top)
            merged += (share.to(tl.float32) - merged) * tl.where(has_it, new / (old + new), 0)[:, None]
            so_far = tl.where(has_it, top + tl.log(old + new), so_far)

    tl.debug_barrier()  # several threads may read one value, so none writes until all have read
    tl.store(_lines(result, b, place, head, column), merged, inside)
    if lse is not None:
        tl.store(_numbers(lse, b, place, head), so_far, live)
