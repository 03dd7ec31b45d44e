"""The ring takes the place of the model's attention and mask functions, so they must be ones that it reproduces."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import plain_method
from ringspan_patches.model.provenance import TRANSFORMERS, authors, written_by

_EAGER = "eager_attention_forward"


def check_attention_function(config: Any, modules: Iterable[nn.Module]) -> None:
    """Refuse a function that the user has registered, or has patched in over one of transformers'."""
    name = config._attn_implementation or "eager"
    for table in ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS:
        if name in table and not written_by(table[name], TRANSFORMERS):
            raise _refusal(name, table[name])
    if name != "eager":
        return
    # Each modelling file has an eager attention of its own, which its layers look up among its globals.
    for layer in {type(module): module for module in modules}.values():
        file = getattr(inspect.unwrap(plain_method(layer)), "__globals__", {})
        if _EAGER in file and not written_by(file[_EAGER], TRANSFORMERS, file["__name__"]):
            raise _refusal(name, file[_EAGER])


def _refusal(name: str, function: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The attention implementation {name!r} runs code from {next(authors(function))}, which the ring would leave "
        "out. Use one of transformers' own, and make any change to q, k or v in the attention layer's forward."
    )
