"""Stopping an optimizer's step whose gradients have missed the averaging, or the optimizer's own weights.

It reads only flags on the host, which the backward has left.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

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
    register_optimizer_step_pre_hook(_before_a_step)


@torch.compiler.disable
def _before_a_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure runs the step's last backward, so the check then comes after it. `args` begin with the optimizer."""
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_check_after, closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(_check_after, args[1], optimizer), *args[2:]), kwargs
    _check(optimizer)
    return None


def _check_after(closure: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _check(optimizer)
    return loss


@torch.compiler.disable
def _check(optimizer: Optimizer) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(vars(weight).get(NO_LONGER_TRAINED) and weight.grad is None for weight in weights):
        raise UnsupportedError(
            "The optimizer has weights that sharding has replaced, so it would not train the model. "
            "Make it after `parallelize` or `pipeline`."
        )
    for checker in list(_checkers):
        if fault := checker.fault_in(weights):
            raise UnsupportedError(fault)
