"""Seeing how many tokens a layer is given. A hook would not do, because it turns the tiles off."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

from tests.support.models import VOCABULARY


class _Widths(TorchFunctionMode):
    def __init__(self, width):
        super().__init__()
        self.width, self.tokens = width, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and result.shape[-1] == self.width:
            self.tokens.append(result.shape[:-1].numel())
        return result


@contextmanager
def tokens_in_linear_layers(width=VOCABULARY):
    """A list with the tokens of each call in this thread's forward that gives `width` outputs: by default, the head's."""
    with _Widths(width) as widths:
        yield widths.tokens
