"""Activation checkpointing and tiles that change from one forward to the next."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ringspan.nn.intercept import Method, swapped
from ringspan.nn.state import Settings
from ringspan.sharded import ShardedTensor, unwrap
from ringspan_patches.features.tiles import tiles_of


@dataclass(frozen=True)
class LayerChoice:
    """How the layers of one forward run."""

    checkpointed: Container[nn.Module]
    tile_tokens: int
    on_backward: Callable[[Tensor], None]  # a hook for each layer's output


class ChosenForward:
    """Intercepts all layers of a decoder. Each recompute keeps the choice that held in its own forward."""

    def __init__(self) -> None:
        self.choice: LayerChoice | None = None

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if (choice := self.choice) is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        is_checkpointed = layer in choice.checkpointed
        settings = Settings(layer.modules() if is_checkpointed else ())
        run = partial(_run, layer, partial(forward, **kwargs), choice.tile_tokens, settings)
        if is_checkpointed:
            # ZeRO-3 has emptied a frozen weight again by the time that torch would compare its shape.
            check = "none" if any(hasattr(weight, "ds_id") for weight in layer.parameters()) else "default"
            outputs = checkpoint(run, *args, use_reentrant=False, determinism_check=check)
        else:
            outputs = run(*args)
        hidden = tree_leaves(outputs)[0]
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            (unwrap(hidden) if isinstance(hidden, ShardedTensor) else hidden).register_hook(choice.on_backward)
        return outputs


def _run(layer: nn.Module, forward: Method, tile_tokens: int, settings: Settings, *args: Any) -> Any:
    with settings.restored(), swapped(layer, "gradient_checkpointing", False), tiles_of(tile_tokens):
        return forward(*args)
