"""From the summaries of all segments to the true state at the end of each, in log2(segments) rounds.

    state = transition @ the parent's state + state from zero

In round n, every segment takes in what its ancestor 2^n back has gathered, which doubles its reach. Gradients flow
the other way through the same rounds. Autograd would keep a copy of the summaries for each round, so the backward
is written out.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ringspan.kernels.base import no_autocast
from ringspan.schedule.ranges import to_device


class Chain:
    """`parents` [1 + segments] is on the host. Number 0 is the empty state, which comes before every span."""

    def __init__(self, parents: Tensor) -> None:
        self._ancestors = [parents]  # 1 back, 2 back, 4 back and so on
        while (further := self._ancestors[-1][self._ancestors[-1]]).any():
            self._ancestors.append(further)
        self._by_heads: dict[int, list[Tensor]] = {}

    def __call__(self, summaries: Tensor, columns: int) -> Tensor:
        """[segments, heads, rows, columns + width] to states [1 + segments, heads, rows, columns]."""
        heads = summaries.shape[1]
        if heads not in self._by_heads:  # segments and heads share one axis, as `bmm` needs
            ancestors = torch.stack(self._ancestors)[..., None] * heads + torch.arange(heads, device="cpu")
            self._by_heads[heads] = list(to_device(ancestors.flatten(1), summaries.device))
        return _States.apply(summaries, columns, self._by_heads[heads])


class _States(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summaries: Tensor, columns: int, ancestors: list[Tensor]) -> Tensor:
        summaries = pad(summaries, (0, 0, 0, 0, 0, 0, 1, 0))
        states, transitions = summaries.flatten(0, 1).split([columns, summaries.shape[3] - columns], dim=2)
        with no_autocast(states):
            for earlier, transition in _rounds(ancestors, transitions):
                states += _times(transition, states.index_select(0, earlier))
        ctx.ancestors = ancestors
        ctx.save_for_backward(states, transitions)
        return states.unflatten(0, summaries.shape[:2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        states, transitions = ctx.saved_tensors
        total, is_matrix = grad.flatten(0, 1), transitions.shape[2] > 1
        with no_autocast(states):
            for earlier, transition in _rounds(ctx.ancestors, transitions):
                total = total.index_add(0, earlier, _times(transition.mT if is_matrix else transition, total))
            initial = states.index_select(0, ctx.ancestors[0])
            of_transitions = total.bmm(initial.mT) if is_matrix else (total * initial).sum(2, keepdim=True)
        return torch.cat([total, of_transitions], dim=2).unflatten(0, grad.shape[:2])[1:], None, None


def _rounds(ancestors: list[Tensor], transition: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's ancestors, with the transitions from their ends."""
    for earlier in ancestors[:-1]:
        yield earlier, transition
        transition = _times(transition, transition.index_select(0, earlier))
    yield ancestors[-1], transition


def _times(transition: Tensor, x: Tensor) -> Tensor:
    """A transition is a matrix, or a column that scales the rows."""
    return transition * x if transition.shape[2] == 1 else transition.bmm(x)
