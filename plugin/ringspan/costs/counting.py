"""Where a forward reports its tokens and FLOPs, so that the model needs to know no meter."""

from typing import Protocol
from weakref import WeakSet


class WorkListener(Protocol):
    def _is_listening(self) -> bool: ...

    def _count_forward(self, tokens: float, flops: float) -> None:
        """This rank's share of a forward's tokens, and its own FLOPs with those of the backward to come."""

    def _count_pooling(self, mean: float, most: float) -> None:
        """The work that the mean rank and the busiest have brought to a step, before they shared it."""


listeners: WeakSet[WorkListener] = WeakSet()


def is_counting() -> bool:
    return any(listener._is_listening() for listener in listeners)


def count_forward(tokens: float, flops: float) -> None:
    for listener in listeners:
        if listener._is_listening():
            listener._count_forward(tokens, flops)


def count_pooling(mean: float, most: float) -> None:
    for listener in listeners:
        if listener._is_listening():
            listener._count_pooling(mean, most)
