"""The trial that declared code must pass to be an island, since a new release of its library may have changed it.

It runs on made-up tokens that are laid out like those of the real call. Beside the probe's three kinds of row, two
sizes of batch show which axes of each result are the tokens'.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ringspan.nn.gathering import with_made_up_weights
from ringspan.nn.randomness import undoing_draws
from ringspan.nn.state import leaving_no_trace
from ringspan_patches.model.probe.checks import LONG, SHORT, is_close
from ringspan_patches.model.probe.determinism import DeterministicMode
from ringspan_patches.model.probe.trial import Trial

_MARKED = [0, 4, SHORT - 1]


@dataclass(frozen=True)
class TokenAxes:
    """Where a tensor has its tokens. Without an axis for the rows, they are all along one."""

    rows: int | None
    tokens: int

    def by_token(self, x: Tensor) -> Tensor:
        """[all tokens, features...]"""
        return (
            x.movedim(self.tokens, 0)
            if self.rows is None
            else x.movedim((self.rows, self.tokens), (0, 1)).flatten(0, 1)
        )

    def arranged(self, by_token: Tensor, rows: int = 1) -> Tensor:
        """The way back."""
        if self.rows is None:
            return by_token.movedim(0, self.tokens)
        return by_token.unflatten(0, (rows, -1)).movedim((0, 1), (self.rows, self.tokens))


@dataclass(frozen=True)
class Passed:
    results: list[TokenAxes | None]  # for each leaf of the module's output. None is for one that is no tensor.
    attention_layers: list[nn.Module]


# Takes the per-token arguments, each [tokens, features...], their number of rows, and the run for any mask.
Call = Callable[[Sequence[Tensor], int, Trial], Any]


def try_module(
    module: nn.Module, call: Call, like: Sequence[Tensor], rows: int, names: dict[nn.Module, str]
) -> Passed | None:
    """None unless the module treats each token by itself, or through attention. `rows` is 1, or 2 for several."""
    device, quiet = like[0].device, DeterministicMode()

    def run(tokens: Sequence[Tensor], rows: int, columns: Tensor | None = None) -> tuple[list[Any], Trial]:
        columns = torch.zeros(len(tokens[0]) // rows, dtype=torch.long, device=device) if columns is None else columns
        trial, given = Trial(names, columns, rows, torch.clone), [x.clone() for x in tokens]
        with trial.running():
            leaves, _ = tree_flatten(call(given, rows, trial))
        if not all(a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(given, tokens, strict=True)):
            raise _Failed  # an edit in place would not reach the sharded tensor
        return leaves, trial

    with leaving_no_trace(module.modules()), undoing_draws(device), torch.compiler.set_stance("force_eager"), quiet:
        try:
            # Each replica tries a module when its own batch first calls it in a new way, so no weights may be gathered.
            with with_made_up_weights(list(module.modules())[1:]):
                return _examine(run, [_made_up(x, rows * SHORT) for x in like], rows)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever it was, the module is still exact on sharded tensors
            return None


class _Failed(Exception):
    pass


def _made_up(like: Tensor, tokens: int) -> Tensor:
    """Integers may be indices, and only 0 is sure to be a valid one."""
    if not like.is_floating_point():
        return like.new_zeros(tokens, *like.shape[1:])
    return torch.randn(tokens, *like.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def _examine(run: Callable[..., tuple[list[Any], Trial]], tokens: list[Tensor], rows: int) -> Passed:
    plain, first = run(tokens, rows)
    uniform, _ = run([x[:1].expand(LONG, *x.shape[1:]) for x in tokens], 1)
    axes = [_token_axes(short, long, rows) for short, long in zip(plain, uniform, strict=True)]

    def by_token(leaves: list[Any]) -> list[Tensor]:
        found = (each.by_token(x) for each, x in zip(axes, leaves, strict=True) if each)
        return [x.reshape(len(x), -1) for x in found if x.is_floating_point()]

    marked_tokens = [
        x.index_fill(0, x.new_tensor(_MARKED).long(), torch.nan) if x.is_floating_point() else x for x in tokens
    ]
    marked, marked_trial = run(marked_tokens, rows)
    for x in *by_token(marked), *marked_trial.results:
        if not set(x.isnan().any(1).nonzero().flatten().tolist()) <= set(_MARKED):
            raise _Failed

    order = (torch.arange(SHORT) * 4 % SHORT + SHORT * torch.arange(rows)[:, None]).flatten().to(tokens[0].device)
    shuffled, shuffled_trial = run([x[order] for x in tokens], rows)
    pairs = [
        *zip([*by_token(plain), *first.results], [*by_token(shuffled), *shuffled_trial.results], strict=True),
    ]
    pairs = [(a[order[: len(a)]], b) for a, b in pairs] + [(x[:1].expand_as(x), x) for x in by_token(uniform)]
    if not all(is_close(a, b, max(1e-3, 4 * torch.finfo(a.dtype).eps)) for a, b in pairs):
        raise _Failed
    return Passed(axes, first.attention_layers)


def _token_axes(short: Any, long: Any, rows: int) -> TokenAxes | None:
    """From one result for `rows` x SHORT tokens, and for 1 x LONG."""
    if isinstance(short, bool | int | float | str | None) and short == long:
        return None
    changes = {sizes: axis for axis, sizes in enumerate(zip(short.shape, long.shape, strict=True))}
    changed = [sizes for sizes in zip(short.shape, long.shape, strict=True) if sizes[0] != sizes[1]]
    if changed == [(rows * SHORT, LONG)]:
        return TokenAxes(None, changes[changed[0]])
    if changed == [(rows, 1), (SHORT, LONG)]:
        return TokenAxes(*map(changes.__getitem__, changed))
    raise _Failed
