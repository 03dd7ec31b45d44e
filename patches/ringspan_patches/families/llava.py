"""LLaVA and the models that pass their images as it does: LLaVA-NeXT, OneVision, Mistral 3 and InternVL."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringspan.schedule.ranges import to_device
from ringspan_patches.features.media.pieces import Inputs, Multimodal, Pieces, expect, ones, table_on_host
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.registry import names_in_forward


class PixtralImages(Pieces):
    """Images padded to one size. The encoder lays their real patches out as one row, [1, patches, width]."""

    encoders = "pixtral"
    beside = ("image_sizes",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        sizes = table_on_host(inputs.get("image_sizes"), 2)
        expect((sizes <= torch.tensor(data.shape[-2:], device="cpu")).all())
        self.costs = (sizes // model.config.vision_config.patch_size).prod(1)

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        return addresses[None]


def _plain_images(model: Any, data: Tensor, inputs: Inputs) -> Pieces:
    """Plain LLaVA has any encoder, and is given sizes only for Pixtral's."""
    return (Pieces if inputs.get("image_sizes") is None else PixtralImages)(model, data, inputs)


class CroppedImages(Pieces):
    """LLaVA-NeXT's overview and crops of each image, which the model stitches together."""

    beside = ("image_sizes",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        grids, side = model.config.image_grid_pinpoints, model.config.vision_config.image_size
        crops = [image_size_to_num_patches(size, grids, side) for size in table_on_host(inputs.get("image_sizes"), 2)]
        self.costs, self.bundles = torch.tensor(crops, device="cpu"), ones(len(crops))
        if (per_sample := inputs.get("batch_num_images")) is not None:
            # OneVision crops only an image that is alone in its sample. To say so of a share, others go in pairs.
            counts = torch.as_tensor(per_sample).tolist()
            expect(sum(counts) == len(crops))
            self.bundles = torch.tensor([size for count in counts for size in _in_pairs(count)], device="cpu")
            self.costs = self.costs.where(self.bundles.repeat_interleave(self.bundles) == 1, 1)
        if data.ndim == 4:
            self.rows = self.costs
        expect(self.rows.sum() == len(data) and (data.ndim == 4 or self.costs.max() <= data.shape[1]))

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        if given.get("batch_num_images") is None:
            return super().arguments(given, chosen)
        is_chosen = torch.isin(self.bundles.cumsum(0) - 1, chosen)
        return super().arguments(given, chosen) | {"batch_num_images": self.bundles[is_chosen]}


class Frames(Pieces):
    """[videos, frames, ...]. A share is passed as videos of one frame each."""

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        expect(data.ndim == 5)
        self.videos, frames = data.shape[:2]
        self.rows = self.costs = self.bundles = ones(self.videos * frames)
        self.per_item = [frames] * self.videos

    def take(self, data: Tensor, chosen: Tensor) -> Tensor:
        chosen = to_device(chosen, data.device)
        return data[chosen // data.shape[1], chosen % data.shape[1]][:, None]


class JoinedFrames(Frames):
    """The features come as [videos, vectors, width]."""

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        is_features = name == "pooler_output"
        return addresses.view(self.videos, -1, 1) if is_features else super().shaped(name, addresses, output)


class OneVisionFrames(Frames):
    """Each video's features end in a learned newline. So do those of each frame here, and only the last is kept."""

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        expect("image_newline" not in names_in_forward(model))  # some versions add it to what would be addresses
        super().read(model, data, inputs)

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        if name != "pooler_output":
            return super().shaped(name, addresses, output)
        by_frame = addresses.view(self.videos, -1, output.shape[1], 1)
        return torch.cat([by_frame[:, :, :-1].flatten(1, 2), by_frame[:, -1, -1:]], dim=1)


class InternImages(Pieces):
    encoders = "internvl_vision"


def _in_pairs(count: int) -> list[int]:
    """7 gives [2, 2, 3]."""
    return [1] * count if count < 2 else [2] * (count // 2 - 1) + [2 + count % 2]


_model = partial(
    Multimodal,
    [
        *("image_sizes", "image_sizes_videos", "batch_num_images"),
        *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
    ],
)
register_family(
    Family(
        model_types=[
            "llava",
            "llava_next",
            "llava_next_video",
            "llava_onevision",
            "video_llava",
            "mistral3",
            "internvl",
        ],
        layers={
            "LlavaModel": _model(image=_plain_images),
            "LlavaNextModel": _model(image=CroppedImages),
            "LlavaNextVideoModel": _model(image=CroppedImages, video=JoinedFrames),
            "LlavaOnevisionModel": _model(image=CroppedImages, video=OneVisionFrames),
            "VideoLlavaModel": _model(image=Pieces, video=Frames),
            "Mistral3Model": _model(image=PixtralImages),
            "InternVLModel": _model(image=InternImages),
        },
    )
)
