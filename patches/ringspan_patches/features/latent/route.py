"""Choosing, for one batch, whether a model with latent attention sends its latents or their K and V."""

import warnings
from typing import Any

from torch import nn

from ringspan.costs.hardware import Hardware
from ringspan.costs.latent import LatentLayer, RankLoad
from ringspan.errors import PerformanceWarning
from ringspan.options import Options
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from ringspan_patches.features.indexed.layers import is_indexed
from ringspan_patches.features.latent.deferral import defer_expansion, obstacle_to_the_matrix
from ringspan_patches.model.call import Call, Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.shard import Shard


class LatentAttention(Feature):
    def __init__(self, ring: ModelOnRing) -> None:
        self._ring = ring
        self._layers: list[nn.Module] = []

    def equip(self, modules: list[nn.Module]) -> None:
        self._layers = [layer for layer in modules if hasattr(type(layer), "expand_kv")]

    def begin(self, call: Call) -> None:
        for layer in self._layers:  # its code may have been patched since the last call
            defer_expansion(layer)

    def before_layers(self, step: Step, shard: Shard) -> None:
        if self._layers and not shard.hides_padding:  # only expanded keys can hide it
            shard.sends_latents = _sends_latents(self._ring, self._layers, shard)
            shard.summing_over_tp = self._ring.summing_over_tp


def _sends_latents(ring: ModelOnRing, layers: list[Any], shard: Shard) -> bool:
    """One answer for all layers, so that they can share a compiled graph, and for all ranks."""
    ranks = shard.transport.size * (ring.tensor_parallel.size if ring.tensor_parallel else 1)
    wanted = any(map(is_indexed, layers))  # which never expand a latent
    wanted = wanted or _latent_is_cheaper(layers[0], shard.layout, ring.options, Hardware.of(shard.device), ranks)
    for layer in layers if wanted else ():
        if obstacle := obstacle_to_the_matrix(layer):
            warnings.warn(
                f"The ring sends full K and V in place of the latent. That is exact, but slower. "
                f"The cause is {shard.names[layer]}: {obstacle}.",
                PerformanceWarning,
                stacklevel=1,
            )
            wanted = False
            break
    return not ring.on_any_rank(not wanted, shard.device)  # a hook may be on one rank only


def latent_shape(layer: Any) -> LatentLayer:
    key_dim = layer.qk_nope_head_dim + layer.qk_rope_head_dim
    return LatentLayer(layer.num_heads, layer.kv_lora_rank, layer.qk_rope_head_dim, key_dim, layer.v_head_dim)


def _latent_is_cheaper(layer: Any, layout: Layout, options: Options, hardware: Hardware, ranks: int) -> bool:
    """For full causal attention, on the rank that ends the longest document. `ranks` counts tp's ranks too."""
    lengths, groups = layout.doc_lengths, layout.merged(options.head_parallel)
    last_token = sum(lengths[: lengths.index(max(lengths)) + 1]) - 1
    busiest = int(groups.owners[groups.starts <= last_token][-1])
    plan = make_plan(groups, Mask.documents(lengths), busiest, options.route)
    pairs, fetched = sum(tiles.work for tiles in plan.all_tiles), sum(step.fetch.incoming for step in plan.steps)
    # That plan is a whole group's under head_parallel, whose ranks each do their share of the heads.
    load = RankLoad(*(count / options.head_parallel for count in (groups.counts[busiest], pairs, fetched)))
    return latent_shape(layer).sends_latent(load, hardware, ranks, options)
