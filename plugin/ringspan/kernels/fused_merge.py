"""The merge as one Triton kernel, which reads and writes the running output once. Import it on a GPU only."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringspan.schedule.ranges import Selection

_VALUES_PER_PROGRAM = 4096


def fused_merge(out: Tensor, lse: Tensor, queries: Selection, call_out: Tensor, call_lse: Tensor) -> None:
    """`merge.plain_merge`, for a running result in fp32."""
    if isinstance(queries, slice):
        out, lse = out[:, queries], lse[:, queries]
    batch, tokens, heads, dim = call_out.shape
    width = triton.next_power_of_2(dim)
    lines = max(1, _VALUES_PER_PROGRAM // width)
    tensors = out, lse, call_out, call_lse
    with torch.cuda.device_of(out):
        merge_kernel[(triton.cdiv(batch * tokens * heads, lines),)](
            *tensors,
            *(x.stride() for x in tensors),
            queries if isinstance(queries, Tensor) else None,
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
    call_out: tl.tensor,
    call_lse: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    call_out_strides: tl.tuple,
    call_lse_strides: tl.tuple,
    queries: tl.tensor,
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
    query = token if queries is None else tl.load(queries + token)  # the token's place in the running result

    lse += b * lse_strides[0] + query * lse_strides[1] + head * lse_strides[2]
    call_lse += b * call_lse_strides[0] + token * call_lse_strides[1] + head * call_lse_strides[2]
    old, new = tl.load(lse, live, other=0), tl.load(call_lse, live, other=0)
    # The two sides' shares of the softmax, scaled by the larger so that neither overflows.
    top = tl.maximum(old, new)
    old, new = tl.exp(old - top), tl.exp(new - top)

    column = tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (column < DIM)
    out += (b * out_strides[0] + query * out_strides[1] + head * out_strides[2])[:, None] + column * out_strides[3]
    call_out += (b * call_out_strides[0] + token * call_out_strides[1] + head * call_out_strides[2])[:, None]
    running = tl.load(out, inside)
    arriving = tl.load(call_out + column * call_out_strides[3], inside).to(tl.float32)
    merged = running + (arriving - running) * (new / (old + new))[:, None]

    tl.debug_barrier()  # several threads may read one value, so none writes until all have read
    tl.store(out, merged, inside)
    tl.store(lse, top + tl.log(old + new), live)
