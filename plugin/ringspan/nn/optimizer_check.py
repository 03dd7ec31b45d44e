"""Stopping an optimizer's step whose gradients have missed the averaging, or the optimizer's own weights.

It reads only flags on the host, which the backward has left.
"""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ringspan.errors import UnsupportedError

NO_LONGER_TRAINED = "_ringspan_replaced"  # an attribute of a weight that has left its model


class Checker(Protocol):
    def fault_in(self, weights: Sequence[Tensor]) -> str | None: ...


_checkers: weakref.WeakSet[Checker] = weakref.WeakSet()


def check_each_step(checker: Checker) -> None:
    """Run a check at each step of any optimizer, for as long as the checker lives."""
    _checkers.add(checker)
    watch_optimizers()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


@torch.compiler.disable
def _check(optimizer: Optimizer, *_: object) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(vars(weight).get(NO_LONGER_TRAINED) and weight.grad is None for weight in weights):
        raise UnsupportedError(
            "The optimizer has weights that sharding has replaced, so it would not train the model. "
            "Make it after `parallelize` or `pipeline`."
        )
    for checker in list(_checkers):
        if fault := checker.fault_in(weights):
            raise UnsupportedError(fault)
