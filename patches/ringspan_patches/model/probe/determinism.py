"""Quieting, in a trial run, two things that look like mixing tokens and are not: noise, and a quantizer's scale."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# What every draw of a random operator becomes. Dropout then keeps all units.
_DRAWS = {
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1),
    **dict.fromkeys(("rand", "rand_like", "uniform_", "randn", "randn_like", "normal", "normal_", "exponential_"), 0.5),
    **dict.fromkeys(("multinomial", "randint", "randint_like"), 0),
}
_RANDOM = {*_DRAWS, "native_dropout", "dropout", "randperm"}
_RANGES = {"amax", "amin", "aminmax", "max", "min", "histc", "_fused_moving_avg_obs_fq_helper"}
_ROUNDINGS = ("round", "fake_quantize", "_fake_quantize", "_fused_moving_avg_obs", "quantize", "histc", "_scaled_mm")


class DeterministicMode(TorchDispatchMode):
    """One of these serves all trial runs of a model, because the first shows whether the model draws or quantizes.

    A quantizer scales by the range of all tokens, and then scales back. On a ring each rank takes the range of its
    own tokens, which changes only the rounding. So in such a model, a marked token's NaN does not enter a range.
    """

    def __init__(self) -> None:
        super().__init__()
        self.quantizes = self.draws = False

    @property
    def has_work(self) -> bool:
        return self.draws or self.quantizes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        self.draws |= all(args[1:3]) if name == "dropout" else name in _RANDOM  # its rate, and whether it trains
        if name == "native_dropout":  # a GPU's, which draws and applies its mask at once
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if name == "dropout":  # under inference mode, it does not come apart into a draw and a product
            return args[0]
        is_range = name in _RANGES or (name == "linalg_vector_norm" and args[1:2] == (torch.inf,))
        if is_range and self.quantizes and args[0].is_floating_point():
            args = args[0].nan_to_num(0), *args[1:]
        result = op(*args, **kwargs)
        if name in _DRAWS:
            result.fill_(_DRAWS[name])
        if name == "randperm":  # a draw that left all in place would hide what it mixes
            result.copy_(result.sort(descending=True).values)
        self.quantizes |= name.startswith(_ROUNDINGS) or (name == "_to_copy" and _narrows(args[0], result))
        return result


def _narrows(before: Tensor, after: Tensor) -> bool:
    return before.is_floating_point() and before.itemsize > after.itemsize == 1 and after.dtype != torch.bool
