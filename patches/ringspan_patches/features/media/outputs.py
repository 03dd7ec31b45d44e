"""The encoders' outputs that a model hands back to its caller, such as `image_outputs`. No address gets out."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan_patches.features.media.addresses import AddressBook, Features
from ringspan_patches.model.output_gradients import refuse_gradient_watchers


@torch.compiler.disable
def without_addresses(outputs: Any, book: AddressBook, sharded: bool) -> Any:
    """Each tensor of addresses becomes its features: gathered, or `sharded` so that they stay where they were made."""
    made: dict[Features, Tensor] = {}
    book.read(*tree_leaves(outputs))

    def resolved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return refuse_gradient_watchers(book.whole(value, made, sharded)) if book.issued(value) else value
        if not any(map(book.issued, tree_leaves(value))):
            return value
        if not isinstance(value, dict):
            return tree_map_only((Tensor, dict), resolved, value, is_leaf=lambda x: isinstance(x, dict))
        for name, item in list(value.items()):  # in place, since an output may have keys that its class does not take
            value[name] = resolved(item)
        return value

    return resolved(outputs)
