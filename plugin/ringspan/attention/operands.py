"""The tensors of one call of attention."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """Their gradients come in the same record."""

    q: Tensor  # [batch, tokens, heads, dim]
    k: Tensor  # [batch, tokens, K/V heads, dim]
    v: Tensor
    sinks: Tensor | None = None  # [heads]
    expansion: Tensor | None = None  # W in latent.py. With it, k and v are the latent and the rotary key.

    def map_tokens(self, function: Callable[[Tensor], Tensor]) -> "Operands":
        """Apply `function` to q, k and v, which are those that have tokens."""
        return self._replace(q=function(self.q), k=function(self.k), v=function(self.v))
