"""The masks that transformers makes for a decoder on the general path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import to_device
from ringspan.sharded import Form, Spread
from ringspan.sharded.pairs import PairTensor
from ringspan_patches.model.mask_stand_ins import dtype_of_mask, in_dtype, mask_from_function, needs_a_mask
from ringspan_patches.model.masks import MaskFunction, has_intervals, read_mask, readable_on_the_host
from ringspan_patches.model.shard import Shard


class ShardedMask(PairTensor):
    """[rows, 1, queries, keys] for a mask with one interval of keys for each query, which an island can be given."""

    shard: Shard

    def _build(self) -> Tensor:
        seen = _seen_by_local_queries(self.shard, self.function).view(-1, *self.form.feature_shape)
        is_additive, zeros = self.dtype.is_floating_point, partial(torch.zeros_like, dtype=self.dtype)
        return zeros(seen).masked_fill_(~seen, torch.finfo(self.dtype).min) if is_additive else seen

    @classmethod
    def _from_functions(cls, *_: Any) -> None:
        """Its function is transformers' own, which knows nothing of the batch's padding and documents."""


def sharded_mask(
    shard: Shard, spread: Spread, function: MaskFunction, dtype: torch.dtype, use_vmap: bool = True
) -> PairTensor:
    batch = shard.batch
    form = Form.of((batch.rows, 1, batch.length, batch.length), (0, 2), spread)
    if has_intervals(on_the_host := readable_on_the_host(function)):
        mask = ShardedMask.of(on_the_host, form, dtype)
        mask.shard = shard
        return mask
    padding = None if batch.is_key is None else to_device(batch.is_key, shard.device)
    pairs: Any = mask_from_function(form, {"mask_function": function, "attention_mask": padding, "use_vmap": use_vmap})
    if batch.packed:
        lengths = torch.tensor(batch.doc_lengths, device="cpu")
        documents = to_device(torch.repeat_interleave(lengths).view(batch.rows, -1), shard.device)
        pairs = pairs & PairTensor.of(lambda row, _, q, k: documents[row, q] == documents[row, k], form, torch.bool)
    return in_dtype(pairs, dtype)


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


def make_mask(shard: Shard, spread: Spread, name: str, plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    batch, function = shard.batch, arguments["mask_function"]
    sizes = [arguments.get(size, arguments["kv_length"]) for size in ("batch_size", "q_length", "kv_length")]
    if sizes != [batch.rows, batch.length, batch.length] or not _has_the_batchs_padding(arguments, shard):
        return plain(**arguments)  # such as another model's, which a hook has called
    if "flash" not in name:  # which reads the positions itself
        _require_separate_documents(function, shard)
    if not batch.packed and not needs_a_mask(name, plain, arguments):
        return None
    return sharded_mask(shard, spread, function, dtype_of_mask(name, arguments), arguments.get("use_vmap", False))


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
