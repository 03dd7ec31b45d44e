"""The option `tile_tokens`: MLPs, experts and norms run on a tile of tokens at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.gathering import OneCall, without_gathering
from ringspan.nn.intercept import Method, intercept_once, interceptors, swapped
from ringspan.nn.state import Settings
from ringspan.nn.tiling import in_tiles
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.attention import current_run
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.mixers import mixer_of
from ringspan_patches.model.probe.trial import Trial
from ringspan_patches.model.registry import hooked_module, unknown_module

_TILED = re.compile(r"(MLP|Mlp|FeedForward|Experts|Norm)$")
# A module with one of these inside stays whole. A router's logits are recorded call by call, a list of experts gives
# each tile other weights, and attention needs all tokens.
_KEEPS_WHOLE = re.compile(r"(Router|Gate|Gating|Experts|ModuleList|Attention)$")
_LEFT_WHOLE = "_ringspan_left_whole"
_chosen_size = ContextVar("ringspan_tile_tokens", default=0)


class Tiling(Feature):
    def __init__(self, size: int) -> None:
        self.size = size

    def equip(self, modules: list[nn.Module]) -> None:
        for module in _mlps_and_norms(modules[0]) if self.size else ():
            intercept_once(module, TiledForward(self.size))


def allow_tiles(decoder: nn.Module) -> None:
    """From now on, its MLPs and norms run in tiles inside `tiles_of`."""
    for module in _mlps_and_norms(decoder):
        intercept_once(module, TiledForward(None))


@contextmanager
def tiles_of(size: int) -> Iterator[None]:
    token = _chosen_size.set(size)
    try:
        yield
    finally:
        _chosen_size.reset(token)


def leave_whole(module: nn.Module) -> None:
    """For a module whose tiles someone else cuts."""
    for part in module.modules():
        vars(part)[_LEFT_WHOLE] = True
        interceptors(part)[:] = [each for each in interceptors(part) if not isinstance(each, TiledForward)]


def _mlps_and_norms(parent: nn.Module) -> Iterator[nn.Module]:
    for module in (child for child in parent.children() if _LEFT_WHOLE not in vars(child)):
        _, *parts = module.modules()
        stays_whole = any(_KEEPS_WHOLE.search(type(part).__name__) for part in parts)
        if _TILED.search(type(module).__name__) and not stays_whole:
            yield module
        else:
            yield from _mlps_and_norms(module)


class TiledForward:
    def __init__(self, size: int | None) -> None:
        """Without a `size`, each call takes that of `tiles_of`."""
        self.size = size

    @torch.compiler.disable
    def __call__(self, module: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not (size := self.size or _chosen_size.get()):
            return forward(*args, **kwargs)
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs  # by place or by name
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        _, *parts = modules = list(module.modules())
        if any(isinstance(x, ShardedTensor) for x in tensors.values()):  # it is no island, but its children may be
            return forward(*args, **kwargs)
        if not tensors or isinstance(current_run.get(), Trial) or any(map(mixer_of, modules)):
            return forward(*args, **kwargs)
        x, *others = tensors.values()
        axis = _token_axis(x)
        if x.ndim < 2 or any(other.shape[: axis + 1] != x.shape[: axis + 1] for other in others):
            return forward(*args, **kwargs)  # it does not treat each token by itself
        if type(module).__name__.endswith("Experts") and not others:
            warn_of_whole(module, "it gets no routing for each token, and so picks the expert by a token's position")
            return forward(*args, **kwargs)
        if unknown := unknown_module(modules):
            warn_of_whole(module, f"ringspan does not know the code of its {type(unknown).__name__}")
            return forward(*args, **kwargs)

        # The backward must not hold on to the tensors, or checkpointing could not free them.
        constants = {key: value for key, value in given.items() if key not in tensors}
        run = _OnTile(module, forward, constants, list(tensors), len(args), axis)
        with OneCall(parts, x) as call:  # also for hooks, which other ranks may not have
            if hooked := hooked_module(parts):
                warn_of_whole(module, f"its {type(hooked).__name__} has a hook")
                return call.finish(run(call.input, *others))
            return call.finish(in_tiles(run, (call.input, *others), size, axis))


class _OnTile:
    """The module's forward on one tile, as the module is now, whenever it is called."""

    def __init__(
        self, module: nn.Module, forward: Method, constants: dict[Any, Any], keys: list[Any], positional: int, axis: int
    ) -> None:
        self.module, self.forward, self.axis = module, forward, axis
        self.constants, self.keys, self.positional = constants, keys, positional
        self.weights = module._parameters  # tensor parallelism swaps them for as long as this call lasts
        self.settings = Settings(module.modules())

    def __call__(self, *tile: Tensor) -> Tensor:
        arguments = self.constants | dict(zip(self.keys, tile, strict=True))
        _, *parts = self.module.modules()
        with without_gathering(parts), swapped(self.module, "_parameters", self.weights), self.settings.restored():
            result = self.forward(*[arguments.pop(place) for place in range(self.positional)], **arguments)
        if not isinstance(result, Tensor) or result.shape[: self.axis + 1] != tile[0].shape[: self.axis + 1]:
            raise UnsupportedError(
                f"{type(self.module).__name__} does not return one vector for each token, so it cannot run "
                "in tiles. Set tile_tokens to 0."
            )
        return result


def _token_axis(x: Tensor) -> int:
    """Of [tokens, width], [1, tokens, ...], or the latter transposed to [1, heads, tokens, dim]."""
    return 0 if x.ndim <= 2 else 2 if x.ndim == 4 and x.stride(2) > x.stride(1) else 1


def warn_of_whole(module: nn.Module, reason: str) -> None:
    warnings.warn(
        f"tile_tokens does not tile {type(module).__name__}, because {reason}. "
        "The result is exact, but that module saves no memory.",
        PerformanceWarning,
        stacklevel=1,
    )
