"""Image features that reach the decoder beside its embeddings."""

from collections.abc import Mapping
from typing import Any

from ringspan_patches.model.shard import Shard


def local_deepstack(shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen3-VL hands its layers more features, one vector for each image token."""
    if inputs.get("deepstack_visual_embeds") is None:
        return {}
    is_image = inputs["visual_pos_masks"]
    mine = shard.take(is_image.flatten().cumsum(0).view_as(is_image) - 1)[shard.take(is_image)]
    return {"deepstack_visual_embeds": [features[mine] for features in inputs["deepstack_visual_embeds"]]}
