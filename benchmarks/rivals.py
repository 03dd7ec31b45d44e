"""One causal attention, forward and backward, done in several ways.

Each rival takes the whole row's q, k, v and output gradient, [1, tokens, heads, dim], and the
document lengths. It returns the tokens that this rank holds, and a step that gives their out, dQ, dK and dV.
"""

from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_cp
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Step
from ringspan import Layout, ring_attention

HEADS, KV_HEADS, DIM = 8, 2, 64
ONE_PROCESS, OURS, TORCH, ULYSSES = "one process", "ringspan", "torch's ring", "DeepSpeed Ulysses"
Rival = Callable[[list[Tensor], list[int]], tuple[Tensor, Step]]

# It would compile for minutes, and bypass the link.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def random_row(tokens: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, tokens, n, DIM, generator=generator).to(dtype) for n in (HEADS, KV_HEADS, KV_HEADS, HEADS)]


def one_process(row: list[Tensor], docs: list[int]) -> tuple[Tensor, Step]:
    """Each document alone, and nothing joined: the least work that torch's fused op can do."""
    steps = [_step(fused_attention, doc) for doc in zip(*(x.split(docs, dim=1) for x in row), strict=True)]
    return torch.arange(sum(docs)), lambda: [step() for step in steps]


def ringspan_ring(row: list[Tensor], docs: list[int], route: str = "direct") -> tuple[Tensor, Step]:
    layout = Layout.zigzag(docs, dist.get_world_size())
    mine = layout.indices(dist.get_rank())

    def attend(*operands: Tensor) -> Tensor:
        return ring_attention(*(x.transpose(1, 2) for x in operands), layout, None, route=route).transpose(1, 2)

    return mine, _step(attend, [x[:, mine] for x in row])


class TorchRing(torch.autograd.Function):
    """torch's `context_parallel` with default options. Its front door has no CPU kernel, but its loop takes one.

    q, k and v are a zigzag shard, [batch, heads, tokens, dim].
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = torch_cp._templated_ring_attention(dist.group.WORLD, 2, kernel, q, k, v, is_causal=True)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return torch_cp._templated_ring_attention_backward(
            dist.group.WORLD, 2, kernel, grad, "grad_out", *ctx.saved_tensors, is_causal=True, dropout_p=0.0
        )


def torch_ring(row: list[Tensor], docs: list[int]) -> tuple[Tensor, Step]:
    mine = Layout.zigzag(docs, dist.get_world_size()).indices(dist.get_rank())

    def attend(*operands: Tensor) -> Tensor:
        return TorchRing.apply(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)

    return mine, _step(attend, [x[:, mine] for x in row])


def ulysses(row: list[Tensor], docs: list[int]) -> tuple[Tensor, Step]:
    deepspeed.init_distributed("gloo")
    mine = Layout.contiguous(docs, dist.get_world_size()).indices(dist.get_rank())
    attention = DistributedAttention(fused_attention, dist.group.WORLD, scatter_idx=2, gather_idx=1)
    return mine, _step(lambda *operands: attention(*operands, batch_dim_idx=0), [x[:, mine] for x in row])


def checked_steps(rivals: dict[str, Rival], row: list[Tensor], docs: list[int]) -> dict[str, Step]:
    """The rivals' steps, warmed up, and shown to compute what one process does."""
    _, reference = one_process(row, docs)
    expected = [torch.cat(parts, dim=1).float() for parts in zip(*reference(), strict=True)]
    steps = {}
    for name, rival in rivals.items():
        mine, steps[name] = rival(row, docs)
        for result, whole in zip(steps[name](), expected, strict=True):
            if not (result - whole[:, mine]).norm() <= max(2 * torch.finfo(row[0].dtype).eps, 1e-5) * whole.norm():
                raise ArithmeticError(f"{name} does not compute what one process does.")
    return steps


def fused_attention(*operands: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in operands)
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _step(attend: Callable[..., Tensor], row: Sequence[Tensor]) -> Step:
    leaves = [x.detach().requires_grad_() for x in row[:3]]

    def step() -> list[Tensor]:
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, row[3])]

    return step
