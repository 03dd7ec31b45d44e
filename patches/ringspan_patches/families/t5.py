"""T5 and its relatives, whose attention adds a learned bias for the distance from a query to a key.

The bias is [1, heads, queries, keys], but has one value for each diagonal. So attention reads it from a table:

    key       0 1 2
    query 0   c d e      table   a b c d e      entry = key - query + queries - 1
          1   b c d
          2   a b c

The first layer hands its bias to all others. Where no code of the user's can see that, the table goes in its place.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringspan.nn.intercept import Arguments, Method, intercept
from ringspan.sharded.pairs import PairTensor
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import ModuleLayer
from ringspan_patches.model.registry import is_stock, undeclared_modules
from ringspan_patches.modules.on_ring import ModuleOnRing


class _RelativeBias(ModuleLayer):
    def equip_on(self, layer: Any, ring: ModuleOnRing) -> None:
        if is_stock(layer, "compute_bias", "_relative_position_bucket"):
            intercept(layer, _ComputeBias(ring), "compute_bias")
            intercept(layer, _Attention(ring))


class _FromTable(PairTensor):
    table: Tensor  # [1, heads, 1, diagonals]


def _bias_from(table: Tensor, queries: int, ring: ModuleOnRing) -> _FromTable:
    form = ring.layouts.form((1, table.shape[1], queries, table.shape[3] - queries + 1), None, [2], table.device)
    values = form.spread.ring.use(table)[0, :, 0]
    bias = _FromTable.of(lambda _, head, q, k: values[head, k - q + (queries - 1)], form, table.dtype, True)
    bias.table = table
    return bias


class _ComputeBias:
    def __init__(self, ring: ModuleOnRing) -> None:
        self._ring = ring

    def __call__(
        self, layer: Any, plain: Method, query_length: int, key_length: int, device: Any = None, **others: Any
    ) -> Tensor:
        ring = self._ring
        if not (_shards(ring, query_length) and others.keys() == {"past_seen_tokens"}):
            return plain(query_length, key_length, device, **others)
        last_query = others["past_seen_tokens"] + query_length - 1
        table = plain(1, query_length + key_length - 1, device, past_seen_tokens=last_query)
        bias = _bias_from(table, query_length, ring)
        return bias if _is_private(ring, layer) else bias.built()


class _Attention:
    def __init__(self, ring: ModuleOnRing) -> None:
        self._ring = ring

    def __call__(self, layer: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring, arguments = self._ring, Arguments(layer, args, kwargs)
        hidden, bias, source = map(arguments.named.get, ("hidden_states", "position_bias", "key_value_states"))
        if hidden is None or not _shards(ring, queries := hidden.shape[1]) or not _is_private(ring, layer):
            return forward(*args, **kwargs)

        def constant(function: Any, keys: int, dtype: torch.dtype) -> PairTensor:
            return PairTensor.of(function, ring.layouts.form((1, 1, queries, keys), None, [2], hidden.device), dtype)

        changes: dict[str, Tensor] = {}
        if type(bias) is Tensor and bias.ndim == 4 and bias.shape[2] == 1 and bias.shape[3] > queries:
            changes["position_bias"] = _bias_from(bias, queries, ring)
        elif (
            source is not None
            and arguments.named.get("position_bias", 0) is None
            and not layer.has_relative_attention_bias
        ):
            zero = hidden.new_zeros(1, 1, 1, 1)  # cross-attention would make zeros of the full size
            changes["position_bias"] = constant(lambda *at: zero.view([1] * at[0].ndim), source.shape[1], zero.dtype)
        has_no_mask = "mask" in arguments.named and arguments.named["mask"] is None
        if has_no_mask and source is None and layer.is_causal and layer.config._attn_implementation == "sdpa":
            changes["mask"] = constant(lambda _, __, q, k: k <= q, queries, torch.bool)  # it would build one
        return tuple(map(_handed_on, arguments.call(forward, **changes)))


def _handed_on(result: Any) -> Any:
    if isinstance(result, _FromTable):
        return result.table
    if isinstance(result, PairTensor):
        return result.built() if result.has_gradient else None
    return result


def _shards(ring: ModuleOnRing, queries: int) -> bool:
    step = ring.running or ring.step_being_recomputed()
    return step is not None and step.shards and ring.layouts.is_worth_sharding(queries)


def _is_private(ring: ModuleOnRing, layer: Any) -> bool:
    """Whether only stock code is given the bias."""
    step: Any = ring.running or ring.step_being_recomputed()
    if _Attention not in step.choices:
        models = (each for each in ring.root.modules() if isinstance(each, PreTrainedModel))
        stacks = [model for model in models if any(isinstance(x, nn.ModuleList) for x in model.children())]
        inside = [module for stack in stacks for module in stack.modules() if module is not stack]
        is_seen = undeclared_modules([*stacks, *inside], layer.config._attn_implementation) or step.hooked & {*inside}
        step.choices[_Attention] = not is_seen
    return bool(step.choices[_Attention])


register_family(
    Family(
        model_types=["t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano", "udop"],
        is_decoder=False,
        layers={r"(T5|MT5|UMT5|LongT5|SwitchTransformers|Pop2Piano|Pix2StructText|Udop)Attention": _RelativeBias()},
    )
)
