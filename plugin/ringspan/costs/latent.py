"""Whether a layer with latent attention should send its latent, or the K and V that it expands to.

The latent is far smaller, but each rank that receives it must expand it, in the forward and again in the backward.
"""

import math
from typing import NamedTuple

import torch

from ringspan.costs.flops import BACKWARD_COST, RESCORING_COST
from ringspan.costs.hardware import Hardware
from ringspan.options import Options

_LEANER = 1.02  # The latent also saves the memory of a layer's K and V, which is worth this much more time.


class RankLoad(NamedTuple):
    """What one rank does in one attention layer."""

    tokens: float  # of its own
    pairs: float  # of a query and a key that it sees
    fetched: float  # tokens whose keys arrive


class LatentLayer(NamedTuple):
    heads: int
    latent_dim: int
    rotary_dim: int
    key_dim: int  # with the rotary part
    value_dim: int

    def numbers_sent(self, options: Options, latent: bool) -> int:
        """Count the numbers sent per token. Each pass over the heads, and each head-parallel ring, needs the latent."""
        if not latent:
            return self.heads * (self.key_dim + self.value_dim)
        heads_at_once = options.tile_kv_heads or self.heads // options.head_parallel
        return math.ceil(self.heads / max(1, heads_at_once)) * (self.latent_dim + self.rotary_dim)

    def expansion_flops(self, load: RankLoad, forwards: int) -> float:
        """Count the FLOPs of expanding latents, in the backward too. Reading the weight costs `latent_dim` tokens."""
        expansions = load.tokens + (forwards + 1 + BACKWARD_COST) * (load.fetched + self.latent_dim)
        return expansions * 2 * self.latent_dim * self.heads * (self.key_dim - self.rotary_dim + self.value_dim)

    def seconds(self, load: RankLoad, hardware: Hardware, cp: int, options: Options, latent: bool) -> float:
        """Attention's forward and backward: its arithmetic, or its transfers where those take longer."""
        forwards = 1 if options.keep_attention else 2
        flops = (
            (forwards + BACKWARD_COST + RESCORING_COST) * load.pairs * 2 * self.heads * (self.key_dim + self.value_dim)
        )
        if latent:
            flops += self.expansion_flops(load, forwards)
        sent = (forwards + 2) * load.fetched * self.numbers_sent(options, latent) * torch.bfloat16.itemsize
        return max(flops / hardware.flops_per_second, sent / hardware.bytes_per_second(cp))

    def sends_latent(self, load: RankLoad, hardware: Hardware, cp: int, options: Options) -> bool:
        latent, expanded = (self.seconds(load, hardware, cp, options, route) for route in (True, False))
        return latent <= _LEANER * expanded
