"""Image features that reach the decoder beside its embeddings."""

from collections.abc import Mapping
from typing import Any

from ringspan_patches.model.media.addresses import NOWHERE, AddressBook
from ringspan_patches.model.shard import Shard

_NAME = "deepstack_visual_embeds"


def local_deepstack(shard: Shard, inputs: Mapping[str, Any], book: AddressBook | None) -> dict[str, Any]:
    """Qwen3-VL hands its layers more features, one vector for each image token. With a `book`, they are addresses."""
    if inputs.get(_NAME) is None:
        return {}
    is_image = inputs["visual_pos_masks"]
    is_local_image = shard.take(is_image)
    if book is None:
        mine = shard.take(is_image.flatten().cumsum(0).view_as(is_image) - 1)[is_local_image]
        return {_NAME: [features[mine] for features in inputs[_NAME]]}
    by_slot = (layer.new_full(is_image.shape, NOWHERE).masked_scatter(is_image, layer) for layer in inputs[_NAME])
    return {_NAME: [book.local(shard, addresses, _NAME)[is_local_image] for addresses in by_slot]}
