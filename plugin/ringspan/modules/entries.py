"""The layers at which a plain input becomes sharded: the blocks, and the front end before them.

An *entry* calls a layer's forward with its input sharded. An input that is sharded already is left as it is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ringspan.modules.layouts import Layouts
from ringspan.nn.intercept import Method, plain_method
from ringspan.sharded import ShardedTensor

Entry = Callable[[Layouts, Any, Method, tuple[Any, ...], dict[str, Any]], Any]


def find_entries(root: nn.Module, blocks: list[nn.Module]) -> Iterator[tuple[nn.Module, Entry]]:
    inside = {module for block in blocks for module in block.modules()}
    yield from ((block, _block) for block in blocks)
    for module in root.modules():
        if module not in inside and (entry := _entry_of(module)):
            yield module, entry


def cast_inputs(root: nn.Module, blocks: list[nn.Module], dtype: torch.dtype) -> None:
    """For FSDP's mixed precision. A cast of all the module's arguments would round timesteps and positions too."""
    for layer, _ in find_entries(root, blocks):
        layer.register_forward_pre_hook(partial(_cast_hidden_states, dtype), with_kwargs=True)


def _cast_hidden_states(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _with_hidden_states(lambda x: x.to(dtype), args, kwargs)


def _with_hidden_states(change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """They are the first floating-point argument that is more than a number for each sample."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    for key, x in given.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1:
            given[key] = change(x)
            break
    return tuple(given.pop(place) for place in range(len(args))), given


def _entry_of(layer: nn.Module) -> Entry | None:
    match layer:
        case nn.Embedding():
            return _embedding
        case nn.Linear():
            return _linear
        case nn.Conv1d():
            return _convolution
        case nn.Conv2d() | nn.Conv3d():
            return _patch_embedding
    return None


def _is_plain(x: object) -> bool:
    return type(x) is Tensor and x.layout == torch.strided and not x.is_nested


def _block(layouts: Layouts, block: nn.Module, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = _with_hidden_states(lambda x: _shard_for(block, layouts, x) if _is_plain(x) else x, args, kwargs)
    return forward(*args, **kwargs)


def _shard_for(block: nn.Module, layouts: Layouts, x: Tensor) -> Tensor:
    """Convolutions have their channels before the tokens. Those over images have no rule, so they get plain input."""
    first_layer = next((each for each in block.modules() if each._parameters and each is not block), None)
    if isinstance(first_layer, nn.Conv1d) and x.ndim == 3 and x.shape[1] == first_layer.in_channels:
        return layouts.shard(x, 0, [2])
    is_an_image = x.ndim > 3 and any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in block.modules())
    return x if is_an_image else _shard_features_last(layouts, x)


def _shard_features_last(layouts: Layouts, x: Tensor) -> Tensor:
    """[tokens, width], [batch, tokens..., width], or [tokens, batch, width] if the first axis is the longer one."""
    if x.ndim == 2:
        return layouts.shard(x, None, [0])
    if x.ndim == 3 and x.shape[0] > x.shape[1]:
        return layouts.shard(x, 1, [0])
    return layouts.shard(x, 0, range(1, x.ndim - 1))


def _linear(layouts: Layouts, _: nn.Module, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One vector for each sample, such as a timestep's, stays plain."""
    if args and _is_plain(x := args[0]) and x.ndim == 3 and x.shape[1] > 1:
        args = _shard_features_last(layouts, x), *args[1:]
    return forward(*args, **kwargs)


def _embedding(layouts: Layouts, _: nn.Module, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A square of indices is more likely the relative positions of queries and keys than a batch."""
    if args and _is_plain(ids := args[0]) and ids.ndim == 2 and ids.shape[0] != ids.shape[1] > 1:
        args = layouts.shard(ids, 1, [0]) if ids.shape[0] > ids.shape[1] else layouts.shard(ids, 0, [1]), *args[1:]
    return forward(*args, **kwargs)


def _convolution(layouts: Layouts, _: nn.Module, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and _is_plain(x := args[0]) and x.ndim == 3:
        args = layouts.shard(x, 0, [2]), *args[1:]
    return forward(*args, **kwargs)


def _patch_embedding(
    layouts: Layouts, layer: nn.Conv2d | nn.Conv3d, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A convolution whose windows tile the image is a linear layer on its patches, so each rank embeds its own."""
    sides, axes = layer.kernel_size, len(layer.kernel_size)
    x: Any = args[0] if len(args) == 1 else None
    if not (_is_plain(x) and x.ndim == 2 + axes and x.shape[1] == layer.in_channels and _tiles_its_input(layer)):
        return forward(*args, **kwargs)
    if any(size < side for size, side in zip(x.shape[2:], sides, strict=True)):
        return forward(x)  # for its error
    for axis, side in enumerate(sides):
        x = x.unfold(2 + axis, side, side)  # a view: [batch, channels, grid..., patch...]
    patches = layouts.shard(x.movedim(1, 1 + axes), 0, range(1, 1 + axes))
    if not isinstance(patches, ShardedTensor):
        return forward(*args)
    return F.linear(patches.flatten(1 + axes), layer.weight.flatten(1), layer.bias).movedim(-1, 1).contiguous()


def _tiles_its_input(layer: nn.Conv2d | nn.Conv3d) -> bool:
    kind = nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Conv3d
    methods = "forward", "_conv_forward"
    is_stock = all(getattr(plain_method(layer, name), "__func__", None) is getattr(kind, name) for name in methods)
    has_no_padding = layer.padding == "valid" or layer.padding == (0,) * len(layer.stride)
    is_dense = layer.groups == 1 and set(layer.dilation) == {1}
    return is_stock and has_no_padding and is_dense and layer.stride == layer.kernel_size
