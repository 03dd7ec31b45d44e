"""The merge as one Triton kernel, which reads and writes the running output once. Import it on a GPU only."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringspan.schedule.ranges import Selection

_VALUES_PER_PROGRAM = 4096


def fused_merge(out: Tensor, lse: Tensor, rows: Selection, block_out: Tensor, block_lse: Tensor) -> None:
    """`engine.merge.merge`, for a running result in fp32."""
    if isinstance(rows, slice):
        out, lse = out[:, rows], lse[:, rows]
    batch, tokens, heads, dim = block_out.shape
    width = triton.next_power_of_2(dim)
    lines = max(1, _VALUES_PER_PROGRAM // width)
    tensors = out, lse, block_out, block_lse
    with torch.cuda.device_of(out):
        merge_kernel[(triton.cdiv(batch * tokens * heads, lines),)](
            *tensors,
            *(x.stride() for x in tensors),
            rows if isinstance(rows, Tensor) else None,
            batch,
            tokens,
            heads,
            dim,
            lines,
            width,
        )


@triton.jit(do_not_specialize=["batch", "tokens"])
def merge_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    block_out: tl.tensor,
    block_lse: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    block_out_strides: tl.tuple,
    block_lse_strides: tl.tuple,
    rows: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # A line is one head of one token. Offsets are int64, because a long row has over 2^31 values.
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    b, token, head = line // HEADS // tokens, line // HEADS % tokens, line % HEADS
    live = b < batch
    row = token if rows is None else tl.load(rows + token)

    lse += b * lse_strides[0] + row * lse_strides[1] + head * lse_strides[2]
    block_lse += b * block_lse_strides[0] + token * block_lse_strides[1] + head * block_lse_strides[2]
    old, new = tl.load(lse, live, other=0), tl.load(block_lse, live, other=0)
    top = tl.maximum(old, new)
    old, new = tl.exp(old - top), tl.exp(new - top)

    column = tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (column < DIM)
    out += (b * out_strides[0] + row * out_strides[1] + head * out_strides[2])[:, None] + column * out_strides[3]
    block_out += (b * block_out_strides[0] + token * block_out_strides[1] + head * block_out_strides[2])[:, None]
    running = tl.load(out, inside)
    arriving = tl.load(block_out + column * block_out_strides[3], inside).to(tl.float32)
    merged = running + (arriving - running) * (new / (old + new))[:, None]

    tl.debug_barrier()  # several threads may read one value, so none writes until all have read
    tl.store(out, merged, inside)
    tl.store(lse, top + tl.log(old + new), live)
