"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: images and videos as one list of patches."""

from typing import Any

from torch import Tensor

from ringspan.schedule.ranges import to_device
from ringspan_patches.features.media.pieces import Inputs, Multimodal, Pieces, expect, ones, table_on_host
from ringspan_patches.model.family import Family, register_family


class QwenImages(Pieces):
    """[patches, ...] with a grid of (frames, height, width) for each item. Attention stays within a frame."""

    encoders = r"qwen(2|2_5|3)_vl.*|qwen3_5.*"
    grid = "image_grid_thw"

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        grid = table_on_host(inputs.get(self.grid), 3)
        expect((grid > 0).all() and not (grid[:, 1:] % model.config.vision_config.spatial_merge_size).any())
        self.per_item = grid[:, 0].tolist()
        self._frames = grid.repeat_interleave(grid[:, 0], dim=0)
        self._frames[:, 0] = 1
        self.rows = self.costs = self._frames.prod(1)
        self.bundles = ones(len(self.rows))
        expect(self.rows.sum() == len(data))

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        return {self.grid: to_device(self._frames[chosen].to(given[self.grid].dtype), given[self.grid].device)}


class QwenVideos(QwenImages):
    grid = "video_grid_thw"


_MODELS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
register_family(
    Family(
        model_types=[*_MODELS, *(f"{name}_text" for name in _MODELS)],
        layers={
            "Qwen(2VL|2_5_VL|3VL|3VLMoe|3_5|3_5Moe)Model": Multimodal(
                ["image_grid_thw", "video_grid_thw", "second_per_grid_ts"], image=QwenImages, video=QwenVideos
            )
        },
        tiny_config={"rope_parameters": {"mrope_section": [2, 1, 1]}},  # the default config leaves it to the model
    )
)
