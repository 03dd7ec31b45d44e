"""Image features that reach the decoder beside its embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringspan.schedule.ranges import to_device
from ringspan_patches.features.media.addresses import NOWHERE, AddressBook
from ringspan_patches.model.shard import Shard

DEEPSTACK, IS_IMAGE = "deepstack_visual_embeds", "visual_pos_masks"


def local_deepstack(shard: Shard, inputs: Mapping[str, Any], book: AddressBook | None) -> dict[str, Any]:
    """DeepStack gives the layers more features, one vector for each image token. With a `book`, they are addresses.

    The mask of image tokens must be on the host.
    """
    if inputs.get(DEEPSTACK) is None:
        return {}
    is_image = inputs[IS_IMAGE]
    on_images = to_device(is_image.flatten()[shard.slots].nonzero()[:, 0], shard.device)  # among the local tokens
    if book is None:
        mine = shard.take(is_image.flatten().cumsum(0).view_as(is_image) - 1)[0, on_images]
        return {DEEPSTACK: [features[mine] for features in inputs[DEEPSTACK]]}
    nowhere = torch.full_like(is_image, NOWHERE, dtype=torch.long)
    by_slot = (nowhere.masked_scatter(is_image, layer) for layer in book.read(*inputs[DEEPSTACK]))
    return {DEEPSTACK: [book.local(shard, addresses, DEEPSTACK)[0, on_images] for addresses in by_slot]}


def beside_the_embeddings(inputs: Mapping[str, Any], layers: int) -> Tensor:
    """[rows, length, (1 + layers) x hidden], with zeros for text. So a token's vectors can travel together."""
    embeddings = inputs["inputs_embeds"]
    features = [torch.zeros_like(embeddings)] * layers
    for layer, own in enumerate(inputs.get(DEEPSTACK) or ()):
        features[layer] = features[layer].masked_scatter(inputs[IS_IMAGE][..., None], own.to(embeddings))
    return torch.cat([embeddings, *features], -1)


def apart_again(vectors: Tensor, is_image: Tensor, layers: int) -> dict[str, Any]:
    """The decoder's arguments, from local tokens of `beside_the_embeddings`. The mask [1, tokens] is on the host."""
    embeddings, *features = vectors.chunk(1 + layers, -1)
    on_images = to_device(is_image[0].nonzero()[:, 0], vectors.device)
    own = [layer[0, on_images] for layer in features]
    return {"inputs_embeds": embeddings.contiguous(), IS_IMAGE: to_device(is_image, vectors.device), DEEPSTACK: own}
