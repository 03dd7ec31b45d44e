"""The towers' outputs that a model hands back to its caller, such as `image_outputs`. No address gets out."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan_patches.model.media.addresses import AddressBook, Features


@torch.compiler.disable
def without_addresses(outputs: Any, book: AddressBook, sharded: bool) -> Any:
    """Each tensor of addresses becomes its features: gathered, or `sharded` so that they stay where they were made."""
    made: dict[Features, Tensor] = {}

    def resolved(tree: Any) -> Any:
        return tree_map_only(Tensor, lambda x: book.whole(x, made, sharded) if book.issued(x) else x, tree)

    if not isinstance(outputs, dict):
        return resolved(outputs)
    for name, value in list(outputs.items()):
        if any(map(book.issued, tree_leaves(value))):
            outputs[name] = resolved(value)
    return outputs
