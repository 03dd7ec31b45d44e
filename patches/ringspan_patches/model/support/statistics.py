"""Layers that sum over tokens on the side, as for a balance loss. On a ring such a sum covers only one shard.

A sum that only goes to a log does no harm, so the probe's finding is a warning. The refusal comes in the backward,
if a gradient reaches a sum that the layer has kept.
"""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringspan.errors import UnsupportedError

_SUMS = {"sum", "mean", "var", "std", "var_mean", "logsumexp", "linalg_vector_norm", "mse_loss"}


class SumsOverTokens(TorchDispatchMode):
    """Around a trial run on `length` tokens, some of them marked. It notes the `layers` that sum over them."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.layers: list[nn.Module] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in _SUMS and self.length in args[0].shape:
            total = tree_leaves(result)[0]
            if self.length not in total.shape and total.isnan().any() and (layer := _running_layer()) is not None:
                self.layers.append(layer)
        return result


def _running_layer() -> nn.Module | None:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def guard_sums(layers: Iterable[nn.Module], names: Mapping[nn.Module, str], local_tokens: int) -> None:
    """After a forward on a shard."""
    for layer in layers:
        warnings.warn(
            f"{names[layer]} sums over tokens, but sees only this rank's. A term of the loss that is made from "
            "such a sum is not one process's.",
            stacklevel=1,
        )
        for name, kept in vars(layer).items():
            is_sum = isinstance(kept, Tensor) and (kept.ndim == 0 or (kept.ndim == 1 and len(kept) != local_tokens))
            if is_sum and kept.grad_fn is not None:
                kept.register_hook(partial(_refuse, f"{names[layer]}.{name}"))


def _refuse(name: str, _: Tensor) -> None:
    raise UnsupportedError(
        f"The loss depends on {name}, which covers only this rank's tokens. Make that term outside the decoder, "
        "from the whole outputs that output_hidden_states=True or output_router_logits=True gives."
    )
