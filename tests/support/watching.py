"""Seeing how many tokens a layer is given. A hook would not do, because it turns the tiles off."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import VOCABULARY


class _Products(TorchDispatchMode):
    def __init__(self, width):
        super().__init__()
        self.width, self.tokens = width, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # A linear layer's forward multiplies by its transposed weight, and its backward does not.
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            x, weight = args[-2:]
            self.tokens += [len(x)] * (weight.shape[1] == self.width and weight.stride(0) == 1)
        return op(*args, **kwargs or {})


@contextmanager
def tokens_in_linear_layers(width=VOCABULARY):
    """A list with the tokens in each run of a layer that has `width` outputs: by default, the head."""
    with _Products(width) as products:
        yield products.tokens
