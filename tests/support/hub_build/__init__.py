"""A build in the hub's format, which stands for all that transformers swaps in on a GPU. See ../hub_kernels.py."""

from . import layers

__all__ = ["layers"]
