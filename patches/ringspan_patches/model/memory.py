"""The memory options that act on a model's modules: `tile_tokens` and `offload`."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ringspan.attention.cache import to_host
from ringspan.errors import UnsupportedError
from ringspan.nn.gathering import begin_call, end_call, without_gathering
from ringspan.nn.override import Override, swapped
from ringspan.nn.tiling import in_tiles
from ringspan.options import Options
from ringspan_patches.model.attention import current_pass
from ringspan_patches.model.hybrid.mixers import Mixer
from ringspan_patches.model.shard import Shard

_TILED = re.compile(r"(MLP|Mlp|FeedForward|Experts|Norm)$")
# A router's logits are recorded call by call, and a list of experts gives each tile other weights.
_ROUTING = re.compile(r"(Router|Gate|Gating|Experts|ModuleList)$")


def save_memory(decoder: nn.Module, options: Options) -> None:
    if options.tile_tokens:
        for module in _mlps_and_norms(decoder):
            _TiledForward(module, options.tile_tokens)
    if options.offload:
        _OffloadedForward(decoder)


def _mlps_and_norms(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        _, *parts = module.modules()
        if _TILED.search(type(module).__name__) and not any(_ROUTING.search(type(part).__name__) for part in parts):
            yield module
        else:
            yield from _mlps_and_norms(module)


class _TiledForward(Override):
    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__(module)
        self.size = size

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs  # by place or by name
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        x, *others = tensors.values()
        axis = _token_axis(x)
        aligned = x.ndim >= 2 and all(other.shape[: axis + 1] == x.shape[: axis + 1] for other in others)
        if not aligned or any(isinstance(module.forward, Mixer) for module in self.module.modules()):
            return self.plain(*args, **kwargs)  # it does not treat each token by itself
        # The backward must not hold on to the tensors, or checkpointing could not free them.
        constants, keys, count = {key: given[key] for key in given if key not in tensors}, list(tensors), len(args)
        _, *parts = self.module.modules()
        weights = self.module._parameters  # tensor parallelism swaps them for as long as this call lasts

        def run(*tile: Tensor) -> Tensor:
            arguments = constants | dict(zip(keys, tile, strict=True))
            with without_gathering(parts), swapped(self.module, "_parameters", weights):
                result = self.plain(*[arguments.pop(place) for place in range(count)], **arguments)
            if not isinstance(result, Tensor) or result.shape[: axis + 1] != tile[0].shape[: axis + 1]:
                raise UnsupportedError(
                    f"{type(self.module).__name__} does not return one row for each token, so it cannot run "
                    "in tiles. Set tile_tokens to 0."
                )
            return result

        x = begin_call(parts, x)
        return end_call(parts, x, in_tiles(run, (x, *others), self.size, axis))


def _token_axis(x: Tensor) -> int:
    """Of [tokens, width], [1, tokens, ...], or the latter transposed to [1, heads, tokens, dim]."""
    return 0 if x.ndim <= 2 else 2 if x.ndim == 4 and x.stride(2) > x.stride(1) else 1


class _OffloadedForward(Override):
    """Whatever does the checkpointing, it keeps the layers' inputs as saved tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shard = current_pass.get()
        if not (isinstance(shard, Shard) and self.module.training and torch.is_grad_enabled()):
            return self.plain(*args, **kwargs)
        if not any(map(_checkpoints, self.module.modules())):
            raise ValueError(
                "offload moves gradient checkpoints to the host, but this model makes none. "
                "Turn on gradient checkpointing, or turn off offload."
            )
        hidden_states = 1, len(shard.slots)

        def pack(saved: Tensor) -> tuple[Tensor, torch.device]:
            return to_host(saved) if saved.shape[:2] == hidden_states else saved.detach(), saved.device

        with saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=True)):
            return self.plain(*args, **kwargs)


def _checkpoints(module: nn.Module) -> bool:
    """By transformers' switch, or as torch's wrapper, which accelerate uses."""
    return getattr(module, "gradient_checkpointing", False) or hasattr(module, "checkpoint_fn")
