"""What a vision-language model needs beyond sharding its text decoder."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from ringspan.errors import UnsupportedError
from ringspan_patches.model.shard import Shard


def has_vision(model: Any) -> bool:
    return hasattr(model, "get_image_features") and getattr(model.config, "vision_config", None) is not None


def may_be_awaited(model: Any, cp: int) -> bool:
    """Whether skipping the vision tower could block others: other replicas, or DDP, which wants every gradient."""
    if not dist.is_initialized():
        return False
    return dist.get_world_size() > cp or not any(isinstance(module, FSDPModule) for module in model.modules())


def blank_image(model: Any, device: torch.device, side: int = 1) -> dict[str, Tensor]:
    """One image as the model's processor would give it; `side` tokens wide where sizes are free."""
    config, dtype = model.config.vision_config, next(model.parameters()).dtype
    if merged := getattr(config, "spatial_merge_size", None):  # Qwen: a list of patches
        patch = 3 * config.temporal_patch_size * config.patch_size**2
        grid = torch.tensor([[1, side * merged, side * merged]], device=device)
        pixels = torch.zeros((side * merged) ** 2, patch, dtype=dtype, device=device)
        return {"pixel_values": pixels, "image_grid_thw": grid}
    size = config.image_size
    return {"pixel_values": torch.zeros(1, 3, size, size, dtype=dtype, device=device)}


def keep_tower_in_step(model: Any, batch: Mapping[str, Any], embeddings: Tensor) -> Tensor:
    """Run the vision tower on a blank image if the batch has none, and add nothing to `embeddings`.

    Other replicas may have images. FSDP, ZeRO and DDP then wait for this one inside the tower.
    """
    images = any(name.startswith("pixel_values") and value is not None for name, value in batch.items())
    if images or batch.get("mm_encoder_outputs"):
        return embeddings
    try:
        features = model.get_image_features(**blank_image(model, embeddings.device), return_dict=True)
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"A batch without an image would leave other ranks waiting in {type(model).__name__}'s vision tower. "
            "Give every batch an image, use FSDP with dp=1, or load the text model alone."
        ) from error
    used = tree_leaves([features.pooler_output, getattr(features, "deepstack_features", None) or []])
    return embeddings + torch.cat([x.flatten()[:0] for x in used]).sum().to(embeddings.dtype)


def local_deepstack(shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen3-VL hands its layers more features, one row for each image token."""
    if inputs.get("deepstack_visual_embeds") is None:
        return {}
    is_image = inputs["visual_pos_masks"]
    rows = shard.take(is_image.flatten().cumsum(0).view_as(is_image) - 1)[shard.take(is_image)]
    return {"deepstack_visual_embeds": [features[rows] for features in inputs["deepstack_visual_embeds"]]}
