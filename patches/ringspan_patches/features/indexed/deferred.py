"""An indexer's scores, which would be [tokens, heads, row], as a recipe that is followed for one tile at a time.

The indexer runs once, on all of this rank's tokens, so each of its modules is called as often as in one process.
But it gets a `Deferred` in place of the row's keys, which notes down what is done with them:

    relu(matmul(q, keys.transpose(-1, -2)) * scale)    ->    [transpose, matmul with q, times scale, relu]
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map

from ringspan.errors import UnsupportedError

# With one deferred operand, none of these can make a score depend on another key than its own.
_FUNCTIONS = {torch.matmul, torch.relu, torch.nn.functional.relu}
_METHODS = {"float", "transpose", "unsqueeze", "squeeze", "relu", "sum"}
_SO_FAR = object()  # among an operation's arguments: the result of the operations before it


def most_scores(device: torch.device) -> int:
    """In one tensor. A CPU wants its cache, a GPU few launches."""
    return 2**18 if device.type == "cpu" else 2**26


def queries_at_once(candidates: int, device: torch.device) -> int:
    return max(1, most_scores(device) // max(candidates, 2**12))


class _Operation(NamedTuple):
    function: Callable[..., Tensor]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Deferred:
    indexer: str  # its name
    keys: Tensor  # [1, candidates, dim]
    queries: torch.Size  # [rows, tokens], with which every other tensor in the recipe begins
    operations: tuple[_Operation, ...] = ()

    def in_a_row(self, queries: slice, seen: slice, first: int, width: int) -> Tensor:
        """[1, queries, `width`] for the candidates from `first` on. Outside those that are `seen`, it is -inf."""
        heads = max(x.shape[2] for x in self.operands())
        at_once = max(1, most_scores(self.keys.device) // (heads * (queries.stop - queries.start)))
        start, stop = first + seen.start, first + seen.stop
        # A document's first tokens see no whole group. Their empty part still has the scores' dtype.
        starts = range(start, stop, at_once) or [start]
        parts = [self._of(queries, slice(each, min(each + at_once, stop))) for each in starts]
        return pad(torch.cat(parts, dim=2), (seen.start, width - seen.stop), value=-torch.inf)

    def _of(self, queries: slice, candidates: slice) -> Tensor:
        """[1, those queries, those candidates]."""
        result = self.keys[:, candidates]

        def operand(x: Any) -> Any:
            return result if x is _SO_FAR else x[:, queries] if isinstance(x, Tensor) else x

        for function, arguments in self.operations:
            args, kwargs = tree_map(operand, arguments)
            result = function(*args, **kwargs)
        if result.shape != (1, queries.stop - queries.start, candidates.stop - candidates.start):
            self._refuse(f"a result of the shape {list(result.shape)}")
        return result

    def operands(self) -> Iterator[Tensor]:
        """Those that belong to the queries, each [rows, tokens, ...]."""
        return (x for each in self.operations for x in tree_leaves(each.arguments) if isinstance(x, Tensor))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Deferred":
        deferred = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Deferred))
        if function not in _FUNCTIONS:
            deferred._refuse(getattr(function, "__name__", repr(function)))
        return deferred._then(function, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "Deferred"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _METHODS:
            self._refuse(name)
        return partial(self._then, getattr(Tensor, name), self)

    def __mul__(self, factor: Any) -> "Deferred":
        return self._then(operator.mul, self, factor)

    def __truediv__(self, divisor: Any) -> "Deferred":
        return self._then(operator.truediv, self, divisor)

    def _then(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> "Deferred":
        leaves = tree_leaves((args, kwargs))
        if sum(isinstance(x, Deferred) for x in leaves) > 1:
            self._refuse("two tensors that both come from the keys")
        if any(isinstance(x, Tensor) and (x.ndim < 3 or x.shape[:2] != self.queries) for x in leaves):
            self._refuse("a tensor that does not have a part for each query")
        operation = _Operation(function, tree_map(lambda x: _SO_FAR if x is self else x, (args, kwargs)))
        return Deferred(self.indexer, self.keys, self.queries, (*self.operations, operation))

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{self.indexer} uses {what} in scoring its keys, which ringspan cannot run on a tile of the scores. "
            "Score them as transformers' own indexers do."
        )
