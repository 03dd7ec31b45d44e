"""What a GPU would do besides attention, counted on meta tensors: bytes through its memory, and launches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.report import Result
from ringspan import Layout, ring_attention
from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.kernels import merge
from ringspan.kernels.base import Share

CP, TOKENS, HEADS, KV_HEADS, DIM = 8, 8192, 32, 8, 128  # Llama-8B's heads; the tokens are a rank's
aten = torch.ops.aten
_ONLY_WRITE = {aten.copy_, aten.fill_, aten.zero_}  # their first argument
_ONLY_THE_SHAPE = {aten.new_full, aten.new_zeros, aten.zeros_like}  # of their first argument


def device_traffic(quick: bool) -> list[Result]:
    plain, fused = ([count(rank, fuse) for rank in range(CP)] for fuse in (False, True))
    setting = f"one forward and backward, the busiest rank of {CP}, {TOKENS:,} tokens a rank, Llama-8B's heads, bf16"
    traffic = {"ringspan": max(each.bytes for each in fused), "torch ops only": max(each.bytes for each in plain)}
    launches = {
        "ringspan": max(each.launches for each in fused),
        "torch ops only": max(each.launches for each in plain),
    }
    return [
        Result(
            f"Computed: GB through device memory besides attention: {setting}",
            {name: size / 1e9 for name, size in traffic.items()},
        ),
        Result("Computed: launches in that case, attention's among them", launches),
    ]


def count(rank: int, fuse: bool) -> "Counter":
    layout, transport = Layout.zigzag([CP * TOKENS], CP), NoLink(rank)
    *leaves, grad = (
        torch.empty(1, TOKENS, heads, DIM, dtype=torch.bfloat16, device="meta").transpose(1, 2).requires_grad_()
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    for _ in range(2):  # the first layer also plans
        with Counter() as counter, counter.fused_merges() if fuse else ExitStack():
            torch.autograd.grad(ring_attention(*leaves, layout, transport), leaves, grad)
    return counter


class NoLink(Transport):
    """What NCCL reads and writes for the messages themselves is not counted."""

    def __init__(self, rank: int, size: int = CP) -> None:
        self.rank, self.names = rank, range(size)

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        return lambda: None


class Counter(TorchDispatchMode):
    """Each operator reads its arguments once, and writes its results once."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.launches = 0

    def __enter__(self) -> "Counter":
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view or "empty" in op.name() or not any(x.is_meta for x in _tensors(result)):
            return result
        self.launches += 1
        if "attention" not in op.name():
            read = args[1:] if op.overloadpacket in _ONLY_WRITE | _ONLY_THE_SHAPE else args
            self.bytes += _size(_tensors([read, result]))
        return result

    @contextmanager
    def fused_merges(self) -> Iterator[None]:
        """In place of each launch of the Triton kernel, add up its loads and stores."""

        def launch(
            total: Tensor | None,
            shares: Sequence[Share],
            _spans: Any,
            result: Tensor,
            lse: Tensor | None,
            tokens: slice,
            _places: Any,
        ) -> None:
            self.launches += 1
            self.bytes += _size(x[:, tokens] for x in (total, result, lse, lse) if x is not None)
            self.bytes += _size(_tensors([(share.values, share.lse) for share in shares]))

        with (
            patch.object(merge, "chosen_merge", lambda *_: merge.fused_where_possible),
            patch("ringspan.kernels.fused_merge._launch", launch),
        ):
            yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)
