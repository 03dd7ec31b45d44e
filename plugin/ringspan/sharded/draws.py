"""Rules for random draws. Each rank draws for its own tokens, and all ranks' generators end in one state.

With an explicit `generator`, or on a small tensor, the draw is made on the whole tensor and equals one process's.
"""

from typing import Any

import torch
from torch import Tensor

from ringspan.nn.randomness import seeded
from ringspan.sharded.along_axis import along_axis
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.operands import lead_of
from ringspan.sharded.per_token import elementwise
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor


def with_own_draws(function: Function, x: ShardedTensor) -> Function:
    """`function` with a random stream for each rank. Every rank seeds it by one draw from the shared generator."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        with seeded(int(torch.randint(2**62, (), device="cpu")) + x.form.spread.ring.transport.rank, x.device):
            return function(*args, **kwargs)

    return draw


def _drawing(function: Function, args: Any, kwargs: dict[str, Any]) -> Function:
    lead = lead_of(args, kwargs)
    if lead.is_small or any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        raise NotLocal
    return with_own_draws(function, lead)


@rule_for(
    """
    rand_like randn_like randint_like bernoulli normal uniform exponential cauchy geometric log_normal random
    poisson binomial _standard_gamma
    """
)
def _for_each_element(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return elementwise(_drawing(function, args, kwargs), *args, **kwargs)


@rule_for("dropout alpha_dropout")
def _dropout(function: Function, x: Tensor, p: float, *args: Any, **kwargs: Any) -> Tensor:
    is_training = args[0] if args else kwargs.get("training", kwargs.get("train"))
    if p == 0 or not is_training:  # no draw is made
        return x
    return _for_each_element(function, x, p, *args, **kwargs)


@rule_for("rrelu")
def _rrelu(function: Function, x: Tensor, **kwargs: Any) -> Tensor:
    return (_for_each_element if kwargs.get("training") else elementwise)(function, x, **kwargs)


@rule_for("dropout1d dropout2d dropout3d")
def _channel_dropout(function: Function, x: Tensor, **kwargs: Any) -> Tensor:
    """One draw serves a whole channel, on whichever ranks it lies. So that is a plain draw, and one process's."""
    if not kwargs["training"] or kwargs["p"] == 0:
        return x
    is_batched = {"dropout1d": x.ndim == 3, "dropout2d": True, "dropout3d": x.ndim == 5}[function.__name__]
    channels = x.shape[: 1 + is_batched]
    return x * function(x.new_ones(*channels, *[1] * (x.ndim - len(channels))), **kwargs)


@rule_for("gumbel_softmax")
def _gumbel_softmax(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return along_axis(4, default=-1, also_tokens=False)(_drawing(function, args, kwargs), *args, **kwargs)


@rule_for("multinomial")
def _multinomial(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    draw = _drawing(function, (x, *args), kwargs)

    def on_part(part: Tensor, dim: int) -> Tensor:
        return draw(part.flatten(0, -2), *args, **kwargs).unflatten(0, part.shape[:-1])

    if x.ndim > 2 or not (x.isfinite() & (x >= 0)).all():  # that must fail on every rank
        raise NotLocal
    return along_axis(1, also_tokens=False)(on_part, x, -1)
