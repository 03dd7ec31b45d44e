"""What has no rule runs on gathered tensors. That is exact for any function, at the price of memory on every rank."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.sharded.form import Form
from ringspan.sharded.operands import lead_of, map_tensors, tensors_in
from ringspan.sharded.tensor import ShardedTensor, wrap

_OURS = "torch", "ringspan", "ringspan_patches"


def gathered(x: Tensor, name: str) -> Tensor:
    """All-gather x for the function `name`, with a warning if it is large."""
    if not isinstance(x, ShardedTensor):
        return x
    if not (x.is_small or x.form.is_cheap_to_gather):
        place, depth = caller()
        warnings.warn(
            f"{name} ({place}) cannot run on a rank's own tokens, so every rank gathers a full tensor of shape "
            f"{list(x.shape)}. That is exact, but takes the memory that sharded tensors save.",
            PerformanceWarning,
            stacklevel=depth,
        )
    return x.full_tensor()


def on_whole_tensors(
    name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], edits: bool, shards_results: bool = True
) -> Any:
    operands = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, ShardedTensor)}
    whole = {key: gathered(x, name) for key, x in operands.items()}
    versions = {key: _version(x) for key, x in whole.items()}
    plain_args, plain_kwargs = tree_map_only(ShardedTensor, lambda x: whole[id(x)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)

    targets = {id(x) for x in tensors_in(args[:1] if kwargs.get("out") is None else kwargs["out"]) if edits}
    targets |= {key for key, x in whole.items() if _version(x) != versions[key]}
    for key, x in operands.items():
        if key in targets:
            _write_back(whole[key], x, name)
    if _is_a_collective(function):  # it counts no edits, and may still be at work
        if hasattr(result, "wait"):
            result.wait()
        with torch.no_grad():
            for key, x in operands.items():
                _write_back(whole[key], x, name)
    if not isinstance(result, Tensor | tuple):
        return result

    def as_the_caller_knows_it(value: Tensor) -> Tensor:
        for key, x in operands.items():
            if value is whole[key]:
                return x
            if _share_memory(value, whole[key]):
                x.note_gathered_view(whole[key])
                return value
        is_new = not any(_share_memory(value, x) for x in tensors_in(plain_args, plain_kwargs))
        return _sharded_like(value, lead_of(*operands.values()).form) if shards_results and is_new else value

    return map_tensors(as_the_caller_knows_it, result)


def _write_back(whole: Tensor, x: ShardedTensor, name: str) -> None:
    if whole.shape != x.shape:
        raise UnsupportedError(f"{name} would change the shape of a sharded tensor in place. Use {name.rstrip('_')}.")
    x.assign(x.form.cut(whole))


def _sharded_like(result: Tensor, operand: Form) -> Tensor:
    """Inside a decoder, a result with the operand's tokens is sharded again, or all later layers would run whole."""
    if operand.spread.ring.few or result.ndim != len(operand.shape) or not _is_dense(result):
        return result
    form = Form(tuple(result.shape), operand.token_axes, operand.spread)
    if form.token_shape != operand.token_shape or form.is_cheap_to_gather:
        return result
    return wrap(form.cut(result), form, result.stride())


def _is_a_collective(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _is_dense(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_quantized or x.is_nested)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return _is_dense(a) and _is_dense(b) and a.untyped_storage() is b.untyped_storage()


def caller() -> tuple[str, int]:
    """The caller's file and line, and its `stacklevel`, for messages only. `skip_file_prefixes` needs Python 3.12."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, depth = frame.f_back, depth + 1
    assert frame is not None
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}", depth
