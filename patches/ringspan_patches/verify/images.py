"""A random image, in the form that a model's processor would give it."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ringspan.nn.loss import IGNORED

_SIDE = 3  # tokens, where the size is free


def has_vision(model: Any) -> bool:
    return hasattr(model, "get_image_features") and getattr(model.config, "vision_config", None) is not None


def with_image(model: Any, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Any] | None:
    """Put an image into the row, across the first chunk edge of a ring of two or three. None if its form is unknown."""
    try:
        image = {name: x.to(model.device) for name, x in _random_image(model, generator).items()}
        with torch.no_grad():
            features = tree_leaves(model.get_image_features(**image, return_dict=True).pooler_output)
            batch = _insert(model, batch, sum(x.shape[:-1].numel() for x in features)) | image
            model(**{name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in batch.items()})
    except Exception:  # each family rejects a wrong guess in its own way
        return None
    return batch


def _random_image(model: Any, generator: torch.Generator) -> dict[str, Tensor]:
    config, takes = model.config.vision_config, inspect.signature(model.get_image_features).parameters

    def pixels(*shape: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}

    if "image_grid_thw" in takes:  # a list of patches
        side, patch = _SIDE * config.spatial_merge_size, 3 * config.temporal_patch_size * config.patch_size**2
        return pixels(side**2, patch) | {"image_grid_thw": torch.tensor([[1, side, side]])}
    if "image_position_ids" in takes:  # patches, and their places
        places = torch.cartesian_prod(*[torch.arange(_SIDE * config.pooling_kernel_size)] * 2)
        return pixels(1, len(places), 3 * config.patch_size**2) | {"image_position_ids": places[None]}
    size = config.image_size if isinstance(config.image_size, int) else config.image_size[0]
    if grids := getattr(model.config, "image_grid_pinpoints", None):  # an overview, and crops
        height, width = grids[0]
        return pixels(1, 1 + height * width // size**2, 3, size, size) | {"image_sizes": torch.tensor([grids[0]])}
    needs_size = "image_sizes" in takes and takes["image_sizes"].default is inspect.Parameter.empty
    return pixels(1, 3, size, size) | ({"image_sizes": torch.tensor([[size, size]])} if needs_size else {})


def _insert(model: Any, batch: dict[str, Any], tokens: int) -> dict[str, Any]:
    ids, cut = batch["input_ids"], batch["input_ids"].shape[1] // 8
    ids = ids + (ids == model.config.image_token_id)  # the random text may have it by chance
    ids = torch.cat([ids[:, :cut], ids.new_full((1, tokens), model.config.image_token_id), ids[:, cut:]], dim=1)
    is_image = ids == model.config.image_token_id
    markers = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys()
    text = {"input_ids": ids, "labels": ids.masked_fill(is_image, IGNORED)}
    return batch | text | dict.fromkeys(markers, is_image.long())
