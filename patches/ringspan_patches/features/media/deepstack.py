"""Image features that reach the decoder beside its embeddings."""

from collections.abc import Mapping
from typing import Any

import torch

from ringspan.schedule.ranges import to_device
from ringspan_patches.features.media.addresses import NOWHERE, AddressBook
from ringspan_patches.model.shard import Shard

DEEPSTACK = "deepstack_visual_embeds"


def local_deepstack(shard: Shard, inputs: Mapping[str, Any], book: AddressBook | None) -> dict[str, Any]:
    """DeepStack gives the layers more features, one vector for each image token. With a `book`, they are addresses.

    The mask of image tokens must be on the host.
    """
    if inputs.get(DEEPSTACK) is None:
        return {}
    is_image = inputs["visual_pos_masks"]
    on_images = to_device(is_image.flatten()[shard.slots].nonzero()[:, 0], shard.device)  # among the local tokens
    if book is None:
        mine = shard.take(is_image.flatten().cumsum(0).view_as(is_image) - 1)[0, on_images]
        return {DEEPSTACK: [features[mine] for features in inputs[DEEPSTACK]]}
    nowhere = torch.full_like(is_image, NOWHERE, dtype=torch.long)
    by_slot = (nowhere.masked_scatter(is_image, layer) for layer in book.read(*inputs[DEEPSTACK]))
    return {DEEPSTACK: [book.local(shard, addresses, DEEPSTACK)[0, on_images] for addresses in by_slot]}
