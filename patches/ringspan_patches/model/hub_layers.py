"""Layers whose forward transformers has replaced with a kernel from the hub, such as norms and activations.

On a GPU it does so for a loaded model, at each switch between `train()` and `eval()`. So a layer may gain or lose its
kernel between any two calls. A kernel reads raw memory, which a sharded output does not have.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ringspan.comm.collectives import entering_the_shard, leaving_the_shard
from ringspan.kernels.hub import loaded_builds
from ringspan.nn.intercept import Method, intercept, interceptors
from ringspan.sharded import ShardedTensor, all_plain, unwrap, wrap

# These act along the last axis alone.
_PER_TOKEN = "RMSNorm", "SiLU", "GeLU", "GeluTanh", "NewGELU", "FastGELU", "QuickGELU"


def has_hub_kernel(module: nn.Module) -> bool:
    return "_kernel_repo" in vars(module)


def hub_authors(module: nn.Module) -> tuple[str, ...]:
    """Where its kernel may have been written. The mark alone proves nothing, because it outlasts a new forward."""
    return tuple(build.__name__ for build in loaded_builds().values()) if has_hub_kernel(module) else ()


def hub_runs_all_of(layer: nn.Module) -> bool:
    """Whether a kernel has replaced a recurrent layer's forward, or a function in it that would call further ones."""
    functions = vars(layer).get("_kernel_funcs", {}).values()
    return any(map(has_hub_kernel, [layer, *(x for x in functions if x.kernel_layer_name.endswith("_forward"))]))


def prepare_for_sharded_inputs(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if hasattr(type(module), "kernel_layer_name") and not takes_sharded_inputs(module):
            intercept(module, _OnLocalTokens())


def takes_sharded_inputs(module: nn.Module) -> bool:
    return any(isinstance(each, _OnLocalTokens) for each in interceptors(module))


class _OnLocalTokens:
    """Gives a hub kernel this rank's tokens of a sharded tensor."""

    def __call__(self, module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not has_hub_kernel(module):
            return forward(*args, **kwargs)
        x = args[0] if len(args) == 1 and not kwargs and module.kernel_layer_name in _PER_TOKEN else None
        if not isinstance(x, ShardedTensor) or x.ndim - 1 in x.form.token_axes:
            return forward(*all_plain(args), **all_plain(kwargs))
        ranks = x.form.spread.ring.transport
        part = entering_the_shard(unwrap(x), ranks)
        # A kernel cannot launch on no tokens, and the weight needs a gradient on every rank.
        padded = part if len(part) else torch.cat([part, part.new_zeros(1, *part.shape[1:])])
        return wrap(leaving_the_shard(forward(padded)[: len(part)], ranks), x.form)
