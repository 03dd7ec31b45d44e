"""What a package needs to describe a model family for `ringspan.register_family`. CONTRIBUTING.md has a guide.

Unlike the rest of the plugin, this module imports transformers.
"""

from ringspan_patches.features.media.pieces import Multimodal, Pieces
from ringspan_patches.features.recurrent.layers import Recurrent
from ringspan_patches.features.recurrent.recurrences import by_heads, convolution, delta_rule, mamba1, mamba2
from ringspan_patches.model.family import Family
from ringspan_patches.model.layers import Layer, StackedExperts

__all__ = [
    "Family",
    "Layer",
    "Multimodal",
    "Pieces",
    "Recurrent",
    "StackedExperts",
    "by_heads",
    "convolution",
    "delta_rule",
    "mamba1",
    "mamba2",
]
