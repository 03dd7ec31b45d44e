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
        if op is torch.ops.aten.mm.default and args[1].shape[1] == self.width and args[1].stride(0) == 1:
            self.tokens.append(len(args[0]))
        return op(*args, **kwargs or {})


@contextmanager
def tokens_in_linear_layers(width=VOCABULARY):
    """A list with the tokens in each run of a layer that has `width` outputs and no bias: by default, the head."""
    with _Products(width) as products:
        yield products.tokens
