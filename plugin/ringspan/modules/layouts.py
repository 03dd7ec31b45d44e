"""Sharding a plain tensor: each of its sequences is cut zigzag-style, in the same way."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.comm.transport import Transport
from ringspan.options import Options
from ringspan.schedule.layout import Layout
from ringspan.sharded import Form, ShardedTensor, ShardGroup, Spread, wrap

_MOST_KEPT = 16


class Layouts:
    """One module's. Tensors of one shape get one `Spread` object, so that they combine with no exchange."""

    def __init__(self, root: nn.Module, transport: Transport, options: Options) -> None:
        self.__setstate__((root, transport, options))

    def __getstate__(self) -> Any:
        return self._root, self._transport, self._options

    def __setstate__(self, state: Any) -> None:
        self._root, self._transport, self._options = state
        self._weights: set[Tensor] = set()
        self._group = ShardGroup(self._transport, torch.device("cpu"), rows=1, few=0, options=self._options)
        self._spreads: dict[object, Spread] = {}

    def is_worth_sharding(self, length: int) -> bool:
        """Zigzag needs two chunks for each rank."""
        return length >= 2 * self._transport.size

    def form(self, shape: Sequence[int], batch: int | None, sequence: Sequence[int], device: torch.device) -> Form:
        """`batch` is the axis of the sequences, if there is one. Their tokens fill the adjacent axes `sequence`."""
        rows, length = 1 if batch is None else shape[batch], math.prod(shape[axis] for axis in sequence)
        is_batch_first = batch is None or batch < sequence[0]
        key = rows, length, is_batch_first, device
        # Taken out and put back, so that the first is the one that was used longest ago.
        self._spreads[key] = spread = self._spreads.pop(key, None) or self._zigzag(*key)
        if len(self._spreads) > _MOST_KEPT:
            del self._spreads[next(iter(self._spreads))]
        return Form.of(shape, sorted([*sequence, *[batch] * (batch is not None)]), spread)  # type: ignore[list-item]

    def shard(self, x: Tensor, batch: int | None, sequence: Sequence[int]) -> Tensor:
        """A short sequence stays plain."""
        if not x.numel() or not self.is_worth_sharding(math.prod(x.shape[axis] for axis in sequence)):
            return x
        form = self.form(x.shape, batch, sequence, x.device)
        return _Shard.apply(x, form) if x.requires_grad and torch.is_grad_enabled() else wrap(form.cut(x), form)

    @torch.inference_mode(False)
    def _zigzag(self, rows: int, length: int, is_batch_first: bool, device: torch.device) -> Spread:
        layout = Layout.zigzag([length], self._transport.size, split_all=True)
        owners = layout.owners.repeat_interleave(layout.sizes)
        group = replace(self._group, device=device, rows=rows, is_averaged=self._is_averaged)
        return Spread(group, owners.repeat(rows) if is_batch_first else owners.repeat_interleave(rows))

    def _is_averaged(self, x: Tensor) -> bool:
        """Whether x is a parameter of the module. FSDP puts its gathered copies there only while a block runs."""
        if not isinstance(x, nn.Parameter):
            return False
        if x not in self._weights:
            self._weights.update(self._root.parameters())
        return x in self._weights


class _Shard(torch.autograd.Function):
    """Its backward is an all-gather, which sends half as much as the all-reduce behind `Form.cut`."""

    @staticmethod
    def forward(ctx: Any, plain: Tensor, form: Form) -> ShardedTensor:
        return ShardedTensor(form.cut(plain.detach()), form)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.full_tensor() if isinstance(grad, ShardedTensor) else grad, None
