"""The masks that transformers makes on the general path. They are None, or 4-D, wherever the plain model's are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import to_device
from ringspan.sharded import Form, ShardedTensor, Spread
from ringspan_patches.model.masks import MaskFunction, read_mask, readable_on_the_host
from ringspan_patches.model.shard import Shard

_making: ContextVar[tuple[Shard, Spread] | None] = ContextVar("ringspan_sharded_masks", default=None)


class ShardedMask(ShardedTensor):
    """[rows, 1, queries, keys], sharded along the queries. The ring needs only its function, so its values are lazy."""

    shard: Shard
    function: MaskFunction
    _built: Tensor | None
    is_unchanged: bool

    @staticmethod
    def of(shard: Shard, spread: Spread, function: MaskFunction, dtype: torch.dtype) -> "ShardedMask":
        batch = shard.batch
        form = Form.of((batch.rows, 1, batch.length, batch.length), (0, 2), spread)
        mask: Any = ShardedMask(torch.empty(0, dtype=dtype, device=shard.device), form)
        mask.shard, mask.function, mask._built, mask.is_unchanged = shard, function, None, True
        return mask

    @property
    def _part(self) -> Tensor:
        if self._built is None:
            seen = _seen_by_local_queries(self.shard, self.function).view(-1, *self.form.feature_shape)
            is_additive, zeros = self.dtype.is_floating_point, partial(torch.zeros_like, dtype=self.dtype)
            self._built = zeros(seen).masked_fill_(~seen, torch.finfo(self.dtype).min) if is_additive else seen
        return self._built

    @_part.setter
    def _part(self, edited: Tensor) -> None:
        self._built, self.is_unchanged = edited, False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and _keeps_all(*args):  # as in `mask[:, :, :, :keys]`
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)


def _keeps_all(x: Tensor, index: Any) -> bool:
    index = index if isinstance(index, tuple) else (index,)
    if index[:1] == (...,):
        index = (slice(None),) * (x.ndim - len(index) + 1) + index[1:]
    pairs = zip(index, x.shape, strict=False)
    return len(index) <= x.ndim and all(type(each) is slice and each.indices(n) == (0, n, 1) for each, n in pairs)


def _seen_by_local_queries(shard: Shard, function: MaskFunction) -> Tensor:
    """[local tokens, length]"""
    batch, queries = shard.batch, shard.slots[: shard.count]
    edges = torch.stack(read_mask(function, batch, "A layer").at(queries)) - queries // batch.length * batch.length
    start, stop = to_device(edges[..., None], shard.device)
    keys = torch.arange(batch.length, device=shard.device)
    seen = (keys >= start) & (keys < stop)
    if batch.is_key is None:
        return seen
    return seen & to_device(batch.is_key, shard.device)[to_device(queries // batch.length, shard.device)]


@contextmanager
def making_sharded_masks(shard: Shard, spread: Spread, implementation: str) -> Iterator[None]:
    _stand_in_for(implementation, ALL_MASK_ATTENTION_FUNCTIONS._global_mapping.get(implementation))
    token = _making.set((shard, spread))
    try:
        yield
    finally:
        _making.reset(token)


def _stand_in_for(name: str, plain: Any) -> None:
    """Outside a forward on the general path, the functions stay exactly what they were."""
    if plain is not None and not hasattr(plain, "_ringspan"):
        ALL_MASK_ATTENTION_FUNCTIONS.register(name, _around(plain, partial(_make_mask, name)))
    if "flash" in name and not hasattr(flash := ALL_ATTENTION_FUNCTIONS[name], "_ringspan"):
        ALL_ATTENTION_FUNCTIONS.register(name, _around(flash, _flash_as_sdpa))


def _around(plain: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(plain, *args, **kwargs)

    vars(function)["_ringspan"] = True
    return function


class _MaskIsNeeded(Exception):
    pass


def _make_mask(name: str, plain: Callable[..., Any], **arguments: Any) -> Any:
    """transformers' own function says whether there is a mask at all. It is stopped when it begins to build one."""
    if (making := _making.get()) is None:
        return plain(**arguments)
    (shard, spread), function = making, arguments["mask_function"]
    batch = shard.batch
    sizes = [arguments.get(size, arguments["kv_length"]) for size in ("batch_size", "q_length", "kv_length")]
    if sizes != [batch.rows, batch.length, batch.length] or not _has_the_batchs_padding(arguments, shard):
        return plain(**arguments)  # such as another model's, which a hook has called
    if "flash" not in name:  # which reads the positions itself
        _require_separate_documents(function, shard)

    def stop(*_: Any) -> None:
        raise _MaskIsNeeded

    try:
        asked = (sdpa_mask if "flash" in name else plain)(**arguments | {"mask_function": stop, "use_vmap": False})
        if asked is None and not batch.packed:
            return None
    except _MaskIsNeeded:
        pass
    dtype = arguments.get("dtype", torch.float32) if name == "eager" else torch.bool
    return ShardedMask.of(shard, spread, readable_on_the_host(function), dtype)


def _has_the_batchs_padding(arguments: dict[str, Any], shard: Shard) -> bool:
    padding, is_key = arguments.get("attention_mask"), shard.batch.is_key
    if padding is None:
        return is_key is None
    return bool(padding.all() if is_key is None else padding.bool().cpu().equal(is_key))


def _require_separate_documents(function: MaskFunction, shard: Shard) -> None:
    batch = shard.batch
    if not batch.packed_by_positions_alone or shard.batch.positions.ndim == 3:
        return
    starts = torch.tensor(batch.doc_lengths, device="cpu").cumsum(0)[:-1]
    start = int(starts[starts % batch.length > 0][0])
    row, zero, first = to_device(torch.tensor([start // batch.length, 0, start % batch.length]), shard.device)
    if function(row, zero, first, first - 1):
        raise UnsupportedError(
            "position_ids mark packed documents, but in one process this model would let them see each other. "
            "Pass cu_seq_lens_q to keep them apart."
        )


def _flash_as_sdpa(flash: Callable[..., Any], module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash-attn reads raw memory. SDPA gives the same result, and has a rule for sharded tensors."""
    if not isinstance(query, ShardedTensor):
        return flash(module, query, *args, **kwargs)
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise UnsupportedError(
            f"{type(module).__name__} has a hook or code of your own inside, and a softcap or sinks, which then cannot "
            'go through flash attention. Load the model with attn_implementation="eager".'
        )
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, *args, **kwargs)
