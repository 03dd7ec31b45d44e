"""Standing in for transformers' mask functions while a forward runs on sharded tensors, so that no mask is built.

The masks are None, or 4-D, wherever the plain model's are. Outside such a forward the functions are what they were.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ringspan.errors import UnsupportedError
from ringspan.modules.layouts import Layouts
from ringspan.schedule.traced import TracedMod
from ringspan.sharded import Form, ShardedTensor
from ringspan.sharded.fallback import gathered
from ringspan.sharded.pairs import PairFunction, PairTensor

# It gets the name of the attention implementation, that one's own mask function, and the arguments for it.
MakeMask = Callable[[str, Callable[..., Any], dict[str, Any]], Any]

_making: ContextVar[MakeMask | None] = ContextVar("ringspan_make_mask", default=None)


@contextmanager
def making_masks(make: MakeMask | None) -> Iterator[None]:
    for name, plain in list(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping.items()):
        if (name in ("sdpa", "eager", "flex_attention") or "flash" in name) and not hasattr(plain, "_ringspan"):
            ALL_MASK_ATTENTION_FUNCTIONS.register(name, _around(plain, partial(_make_mask, name)))
    for name, flash in list(ALL_ATTENTION_FUNCTIONS._global_mapping.items()):
        if "flash" in name and not hasattr(flash, "_ringspan"):
            ALL_ATTENTION_FUNCTIONS.register(name, _around(flash, _flash_as_sdpa))
    token = _making.set(make)
    try:
        yield
    finally:
        _making.reset(token)


def _around(plain: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(plain, *args, **kwargs)

    vars(function)["_ringspan"] = True
    return function


def _make_mask(name: str, plain: Callable[..., Any], *args: Any, **arguments: Any) -> Any:
    make = _making.get()
    return plain(*args, **arguments) if make is None or args else make(name, plain, arguments)


class _MaskIsNeeded(Exception):
    pass


def needs_a_mask(name: str, plain: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """transformers' own function says so. It is stopped when it begins to build one."""

    def stop(*_: Any) -> None:
        raise _MaskIsNeeded

    try:
        asked = masking_utils.sdpa_mask if "flash" in name else plain
        return asked(**arguments | {"mask_function": stop, "use_vmap": False}) is not None
    except _MaskIsNeeded:
        return True


def dtype_of_mask(name: str, arguments: dict[str, Any]) -> torch.dtype:
    return arguments.get("dtype", torch.float32) if name == "eager" else torch.bool


def pair_mask(layouts: Layouts, name: str, plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A `MakeMask` for any module. A mask with few queries is small, and FlexAttention's is not dense."""
    if name == "flex_attention" or not layouts.is_worth_sharding(arguments.get("q_length", 0)):
        return plain(**arguments)
    if not needs_a_mask(name, plain, arguments):
        return None
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    form = layouts.form(shape, 0, [2], torch.device(arguments.get("device", "cpu")))
    return in_dtype(mask_from_function(form, arguments), dtype_of_mask(name, arguments))


def mask_from_function(form: Form, arguments: dict[str, Any]) -> PairTensor:
    """`arguments` are those of transformers' `sdpa_mask`."""
    function, first_query, first_key = (
        arguments["mask_function"],
        arguments.get("q_offset", 0),
        arguments.get("kv_offset", 0),
    )
    padding = masking_utils.prepare_padding_mask(arguments.get("attention_mask"), form.shape[3], first_key)
    padding = None if padding is None else gathered(padding, "A padding mask").to(torch.bool, copy=True)
    function = _for_tensors(function, form.spread.ring.device) if arguments.get("use_vmap") else function
    sees_all = function is masking_utils.bidirectional_mask_function

    def is_seen(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        key = key + first_key
        seen = key >= 0 if sees_all else function(sequence, head, query + first_query, key)
        return seen if padding is None else seen & padding[sequence, key]

    return PairTensor.of(is_seen, form, torch.bool)


def in_dtype(seen: Any, dtype: torch.dtype) -> Any:
    """Eager attention adds its mask to the scores."""
    return seen if dtype == torch.bool else torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _for_tensors(function: PairFunction, device: torch.device) -> PairFunction:
    """For a user's overlay, which is written for single indices."""
    traced = TracedMod.of(function, device)
    return lambda *indices: traced.on_grid(*indices) if indices[0].ndim else traced(*indices)


def _flash_as_sdpa(flash: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """flash-attn reads raw memory. SDPA gives the same result, and has a rule for sharded tensors."""
    if not any(isinstance(x, ShardedTensor) for x in (*args, *kwargs.values())):
        return flash(module, *args, **kwargs)
    mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    is_in_the_keywords = any(kwargs.get(name) is not None for name in ("cu_seq_lens_q", "sliding_window"))
    is_the_decoders = any(isinstance(x, ShardedTensor) and x.form.spread.ring.run for x in args)
    if not isinstance(mask, PairTensor) and not is_the_decoders and (is_in_the_keywords or mask is not None):
        return flash(module, *(gathered(x, "flash attention") for x in args), **kwargs)
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise UnsupportedError(
            f"{type(module).__name__} runs on sharded tensors, and has a softcap or sinks, which then cannot go "
            'through flash attention. Load the model with attn_implementation="eager".'
        )
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, *args, **kwargs)
