"""DeepSeek-V4's attention. A query sees a short window of tokens, and summaries of the groups of tokens before it.

    tokens       a b c d e f g h i j        The window travels by its usual plan. Each rank makes some of the
    summaries    [  0  ] [  1  ]            summaries, and all ranks get them all, as common keys. In every
    query j      [  0  ] [  1  ] i j        second layer, an indexer selects among them.

The layer would join the summaries to its keys, and their mask to its own. It is given none of either to join.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.attention.operands import Operands
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan.kernels.sparse import NO_KEY
from ringspan.nn.intercept import Arguments, Method, intercept_once
from ringspan.schedule.ranges import to_device
from ringspan_patches.features.indexed.deferred import Deferred, queries_at_once
from ringspan_patches.features.indexed.groups import SummaryGroups
from ringspan_patches.features.indexed.indexing import Plain, require_stated_boundaries, show_the_probe
from ringspan_patches.features.indexed.rows import unpadded_counts
from ringspan_patches.model.attention import DecoderRun, LayerRun, RingMask
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import CustomAttention
from ringspan_patches.model.masks import MaskFunction, WithCommonKeys, read_mask
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.stand_ins import handing_over, modelling_files, stand_in

_WINDOW, _SUMMARIES = "sliding_attention", "compression"  # the layer's two masks


class _CompressedAttention(CustomAttention):
    def equip(self, module: Any) -> None:
        file = next(file for file in modelling_files(module) if "compress_kv" in file)
        stand_in(file, "compress_kv", _compress)
        stand_in(file, "select_compression_indices", partial(handing_over, _Compressing, "select"))
        intercept_once(module, _layer_forward)
        intercept_once(module.compressor, _compressor_forward)
        if module.compressor.indexer is not None:
            intercept_once(module.compressor.indexer, _indexer_forward)


def _has_a_compressor(layer: nn.Module) -> bool:
    return "compressor" in layer._modules and any("compress_kv" in file for file in modelling_files(layer))


@torch.compiler.disable
def _layer_forward(layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = Arguments(layer, args, kwargs)
    window = arguments.named["attention_mask"][_WINDOW]
    if not isinstance(window, RingMask) or window.owner is None:
        return forward(*args, **kwargs)
    run = window.owner
    call = _ShardCompressing(run, layer) if isinstance(run, Shard) else _Compressing(run, layer)
    masks = {_WINDOW: _JoinedMask(window.function, window.padding, call), _SUMMARIES: call}
    return arguments.call(forward, attention_mask=masks)


class _JoinedMask(RingMask):
    dtype = torch.float32  # for the summaries' mask, which is empty

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0][0] if function is torch.cat and not args[0][1].numel() else NotImplemented


def _compressor_forward(compressor: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = Arguments(compressor, args, kwargs)
    call = arguments.named["attention_mask"]
    return arguments.call(forward, cache=call) if isinstance(call, _Compressing) else forward(*args, **kwargs)


def _indexer_forward(indexer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():  # a selection has no gradient
        return forward(*args, **kwargs)


def _compress(plain: Plain, kv: Tensor, gate: Tensor, bias: Tensor, attention_mask: Any, **settings: Any) -> Any:
    if isinstance(attention_mask, _Compressing):
        return attention_mask.compress(plain, kv, gate, bias, **settings)
    return plain(kv, gate, bias, attention_mask, **settings)


class _Compressing(LayerRun):
    """The mask and the cache of one call's compressor and indexer. This one goes through the motions, for a trial."""

    def __init__(self, run: DecoderRun, layer: Any) -> None:
        super().__init__(run)
        self._indexer, self._queries = layer.compressor.indexer, torch.Size([run.rows, len(run.columns)])

    def __getitem__(self, index: Any) -> Tensor:
        return unpadded_counts(self.rows, len(self.columns), self.columns.device)[index]

    def compress(self, plain: Plain, kv: Tensor, gate: Tensor, bias: Tensor, **settings: Any) -> Any:
        """The summaries [rows, groups, dim], their positions, and two things that only a real cache needs."""
        show_the_probe(self.run, kv, gate)
        return plain(kv, gate, bias, self[:], **settings)

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        """No tokens came before this call."""

    def update_compressed_states(self, summaries: Tensor, *_: Any, name: str = "indexer", **__: Any) -> Any:
        if name == "indexer":
            return Deferred(self.names[self._indexer], self._of_all_groups(summaries), self._queries)
        self._summaries = self._of_all_groups(summaries)
        return summaries[:, :0]

    def _of_all_groups(self, summaries: Tensor) -> Tensor:
        return summaries

    def select(self, plain: Plain, scores: Deferred, budget: int, **settings: Any) -> Tensor:
        """[rows, tokens, budget]: the selected groups' numbers in their documents."""
        show_the_probe(self.run, *scores.operands())
        return torch.zeros(*self._queries, 1, dtype=torch.int32, device=scores.keys.device)

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        return self.run.attend(module, mask, operands, scoring)


class _ShardCompressing(_Compressing):
    run: Shard

    def __init__(self, shard: Shard, layer: Any) -> None:
        super().__init__(shard, layer)
        require_stated_boundaries(shard, layer.compressor)
        self._groups = shard.once(SummaryGroups, layer.compressor.compress_rate, bool(layer.compressor.overlap_groups))

    def compress(self, plain: Plain, kv: Tensor, gate: Tensor, bias: Tensor, **settings: Any) -> Any:
        states = torch.cat([kv, gate], dim=2)[0]
        blank = states.new_zeros(1, states.shape[1])
        blank[:, kv.shape[2] :] = torch.finfo(states.dtype).min / 2  # -inf would make the softmax of a blank group NaN
        kv, gate = self._groups.fetch(states, blank)[None].chunk(2, dim=2)
        summaries, *_ = plain(kv, gate, bias, unpadded_counts(1, kv.shape[1], kv.device), **settings)
        return summaries[:, self._groups.kept], self._groups.positions, None, None

    def _of_all_groups(self, summaries: Tensor) -> Tensor:
        return self._groups.gather(summaries)

    def select(self, plain: Plain, scores: Deferred, budget: int, **settings: Any) -> Tensor:
        groups = self._groups

        def in_tiles() -> tuple[Tensor]:
            selected = scores.keys.new_full((*self._queries, budget), NO_KEY, dtype=torch.int32)
            for tile in groups.tiles(queries_at_once(max(groups.widths), scores.keys.device)):
                row = scores.in_a_row(tile.queries, tile.seen, groups.first_groups[tile.row], groups.widths[tile.row])
                best = plain(row, tile.counts, budget, **settings)
                selected[:, tile.queries, : best.shape[2]] = best
            return (selected,)

        (self._selected,) = self.run.attention.kept_or(self._indexer, in_tiles)
        return self._selected

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        shard, kv = self.run, operands.k
        if kv.data_ptr() != operands.v.data_ptr():
            raise UnsupportedError(
                f"{self.names[module]} has separate keys and values, but compressed attention needs one tensor."
            )
        own, spare = kv.split([shard.count, kv.shape[1] - shard.count], dim=1)
        kv = torch.cat([own, self._summaries[:, :, None], spare], dim=1)
        if self._indexer is None:
            return shard.attend(
                module, WithCommonKeys(mask, self._groups.finished), operands._replace(k=kv, v=kv), scoring
            )
        scoring = replace(scoring, selected=self._keys_of_each_query(module, mask), keys_begin_with_values=True)
        return shard.attend(
            module, WithCommonKeys(mask, self._groups.all), operands._replace(k=kv[..., :0], v=kv), scoring
        )

    def _keys_of_each_query(self, module: nn.Module, mask: MaskFunction) -> Tensor:
        """[local tokens, window + budget]. The common keys are numbered on from the last token."""
        shard, groups = self.run, self._groups
        window_mask = read_mask(mask, shard.batch, self.names[module])
        (start, stop), widest = window_mask.at(groups.tokens), int((window_mask.stop - window_mask.start).max())
        first_summary = sum(shard.layout.doc_lengths) + groups.finished.start[groups.tokens]
        start, stop, first_summary = to_device(torch.stack([start, stop, first_summary]).int()[..., None], shard.device)
        window = start + torch.arange(widest, dtype=torch.int32, device=shard.device)
        selected = self._selected[0, : shard.count]
        summaries = (selected + first_summary).masked_fill_(selected == NO_KEY, NO_KEY)
        return torch.cat([window.masked_fill_(window >= stop, NO_KEY), summaries], dim=1)


register_family(
    Family(
        model_types=["deepseek_v4"],
        layers={_has_a_compressor: _CompressedAttention("attends to summaries of its sequence")},
        tiny_config={"compress_rates": {"heavily_compressed_attention": 7}},
    )
)
